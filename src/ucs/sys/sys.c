#include <ucs/sys/sys.h>

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

static char host_name[HOST_NAME_MAX + 1];

static void read_host_name(void)
{
    gethostname(host_name, sizeof(host_name) - 1);
}

const char *ucs_get_host_name(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_host_name);
    return host_name;
}

size_t ucs_get_page_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* Returns the lowest value of `file_name` in the cgroup `path` and its ancestors, and truncates
 * `path`. A container mounts only a subtree of the hierarchy, so a directory may be missing. */
static size_t read_lowest_limit(const char *hierarchy, char *path, const char *file_name)
{
    size_t lowest_limit = SIZE_MAX;

    for (char *path_end = strchrnul(path, '\n'); path_end; path_end = strrchr(path, '/')) {
        char file_path[PATH_MAX], text[32];
        *path_end = '\0';
        snprintf(file_path, sizeof(file_path), "%s%s/%s", hierarchy, path, file_name);
        FILE *file = fopen(file_path, "re");
        if (!file)
            continue;
        size_t limit = fgets(text, sizeof(text), file) ? strtoul(text, nullptr, 10) : 0;
        if (limit > 0) /* "max" parses as 0 */
            lowest_limit = ucs_min(lowest_limit, limit);
        fclose(file);
    }
    return lowest_limit;
}

size_t ucs_read_cgroup_memory_limit(const char *membership_path, const char *mount_point)
{
    FILE *membership = fopen(membership_path, "re");
    char line[PATH_MAX], v1_hierarchy[PATH_MAX];
    size_t limit = SIZE_MAX;

    if (!membership)
        return limit;
    snprintf(v1_hierarchy, sizeof(v1_hierarchy), "%s/memory", mount_point);
    while (fgets(line, sizeof(line), membership)) {
        char *path = line; /* a line is ID:CONTROLLERS:PATH, and CONTROLLERS is empty in v2 */
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        size_t line_limit = SIZE_MAX;
        if (path && !*controllers)
            line_limit = read_lowest_limit(mount_point, path, "memory.max");
        else if (path && strstr(controllers, "memory"))
            line_limit = read_lowest_limit(v1_hierarchy, path, "memory.limit_in_bytes");
        limit = ucs_min(limit, line_limit);
    }
    fclose(membership);
    return limit;
}

size_t ucs_get_memory_size(void)
{
    size_t limit = ucs_read_cgroup_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup");
    return ucs_min((size_t)sysconf(_SC_PHYS_PAGES) * ucs_get_page_size(), limit);
}

/* Returns true if a descriptor refers to `path`, or if the descriptors cannot be listed. */
static bool is_file_open(const char *path)
{
    DIR *descriptors = opendir("/proc/self/fd");
    char target[PATH_MAX];

    if (!descriptors)
        return true;
    int directory_fd = dirfd(descriptors);
    bool is_open = directory_fd < 0;
    for (struct dirent *entry; !is_open && (entry = readdir(descriptors));) {
        ssize_t length = readlinkat(directory_fd, entry->d_name, target, sizeof(target));
        is_open = length == (ssize_t)strlen(path) && !memcmp(target, path, length);
    }
    closedir(descriptors);
    return is_open;
}

void ucs_unmap_closed_files(const char *path_prefix)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[PATH_MAX + 128], *rest;

    if (!maps)
        return;
    while (fgets(line, sizeof(line), maps)) {
        *strchrnul(line, '\n') = '\0';
        uintptr_t start = strtoul(line, &rest, 16), end = strtoul(rest + 1, nullptr, 16);
        const char *path = strchrnul(line, '/');
        if (!strncmp(path, path_prefix, strlen(path_prefix)) && !is_file_open(path))
            munmap((void *)start, end - start);
    }
    fclose(maps);
}

uint64_t ucs_random(void)
{
    uint64_t value = 0;
    while (getrandom(&value, sizeof(value), 0) < 0 && errno == EINTR) {
    }
    return value ? value : 1;
}

/* FNV-1a. */
uint32_t ucs_checksum(const void *data, size_t length)
{
    uint32_t sum = 2166136261U;
    for (size_t i = 0; i < length; i++)
        sum = (sum ^ ((const uint8_t *)data)[i]) * 16777619U;
    return sum;
}

void ucs_make_printable(char *text)
{
    for (; *text; text++) {
        if ((unsigned char)*text < ' ' || *text == 0x7f)
            *text = '?';
    }
}

FILE *ucs_output_open(const char *pattern, const char *mode)
{
    if (!strcasecmp(pattern, "stdout"))
        return stdout;
    if (!strcasecmp(pattern, "stderr"))
        return stderr;

    char path[PATH_MAX] = "";
    size_t used = 0;
    for (const char *position = pattern; *position && used < sizeof(path); position++) {
        if (position[0] == '%' && position[1] == 'p') {
            used += snprintf(path + used, sizeof(path) - used, "%d", getpid());
            position++;
        } else if (position[0] == '%' && position[1] == 'h') {
            used += snprintf(path + used, sizeof(path) - used, "%s", ucs_get_host_name());
            position++;
        } else {
            path[used++] = *position;
        }
    }
    if (used >= sizeof(path)) {
        errno = ENAMETOOLONG;
        return nullptr;
    }
    return fopen(path, mode);
}

void ucs_output_close(FILE *stream)
{
    if (stream == stdout || stream == stderr)
        fflush(stream);
    else
        fclose(stream);
}
