/* The files through which libibverbs finds the device. */
#include "model.h"

#include <err.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define PCI "devices/pci0000:00/0000:03:00.0"
#define DEVICE PCI "/infiniband/mlx5_0"
#define VERBS "class/infiniband_verbs"

static const struct {
    const char *path, *text, *link;
} entries[] = {
    {.path = PCI "/modalias", .text = "pci:v000015B3d00001017sv000015B3sd00000001bc02sc07i00"},
    {.path = PCI "/vendor", .text = "0x15b3"},
    {.path = PCI "/device", .text = "0x1017"},
    {.path = PCI "/numa_node", .text = "-1"},
    {.path = DEVICE "/node_type", .text = "1: CA"},
    {.path = DEVICE "/node_guid", .text = "0002:c903:0000:0001"},
    {.path = DEVICE "/ports/1/pkeys/0", .text = "0xffff"},
    {.path = DEVICE "/device", .link = "../.."},
    {.path = "class/infiniband/mlx5_0", .link = "../../" DEVICE},
    {.path = VERBS "/abi_version", .text = "6"},
    {.path = VERBS "/uverbs0/abi_version", .text = "1"},
    {.path = VERBS "/uverbs0/dev", .text = "231:192"},
    {.path = VERBS "/uverbs0/ibdev", .text = "mlx5_0"},
    {.path = VERBS "/uverbs0/device", .link = "../../../" PCI},
};

static void make_parents(char *path, size_t start)
{
    for (char *slash = strchr(path + start, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0755);
        *slash = '/';
    }
}

static bool write_line(const char *path, const char *text)
{
    FILE *file = fopen(path, "we");

    if (!file)
        return false;
    fprintf(file, "%s\n", text);
    return fclose(file) == 0;
}

static void create_entry(const char *root, const char *name, const char *text, const char *link)
{
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", root, name);
    make_parents(path, strlen(root) + 1);
    if (link ? symlink(link, path) != 0 : !write_line(path, text))
        err(EXIT_FAILURE, "cannot create %s", path);
}

static void create_gid_file(const char *root, const char *directory, unsigned index,
                            const char *text)
{
    char name[128];

    snprintf(name, sizeof(name), DEVICE "/ports/1/%s/%u", directory, index);
    create_entry(root, name, text, nullptr);
}

/* An unused entry is all zeros. */
static void create_gid(const char *root, unsigned index)
{
    const port_gid_t *gid = port_get_gid(index);
    char text[48];
    int length = 0;

    for (unsigned i = 0; i < sizeof(gid->raw); i++)
        length += sprintf(text + length, i && i % 2 == 0 ? ":%02x" : "%02x", gid ? gid->raw[i] : 0);
    create_gid_file(root, "gids", index, text);
    if (gid)
        create_gid_file(root, "gid_attrs/types", index,
                        gid->roce_version == 2 ? "RoCE v2" : "IB/RoCE v1");
    if (gid && model.roce)
        create_gid_file(root, "gid_attrs/ndevs", index, "lo");
}

void sysfs_create(const char *root)
{
    for (size_t i = 0; i < sizeof(entries) / sizeof(*entries); i++)
        create_entry(root, entries[i].path, entries[i].text, entries[i].link);
    for (unsigned i = 0; i < port_get_gid_table_size(); i++)
        create_gid(root, i);
}
