#include <ucs/debug/log.h>
#include <ucs/sys/sys.h>
#include <uct/ib/ib_library.h>

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>

uct_ibv_t uct_ibv;
static bool is_loaded;

static bool has_rdma_device(void)
{
    char pattern[PATH_MAX];
    glob_t matches;

    snprintf(pattern, sizeof(pattern), "%s/class/infiniband_verbs/uverbs*",
             secure_getenv("SYSFS_PATH") ?: "/sys"); /* as in libibverbs */
    bool has_match = glob(pattern, GLOB_NOSORT, nullptr, &matches) == 0;
    globfree(&matches);
    return has_match;
}

/* Runs in a forked child, after ucs/sys/fd.c has closed our descriptors. A mapping also holds a
 * device open, so our queue pairs would go on acknowledging packets after the parent's exit. The
 * kernel does not report which descriptor a mapping came from, so all mappings of a device stay if
 * another library has that device open. */
static void unmap_devices(void)
{
    ucs_unmap_closed_files("/dev/infiniband/uverbs");
}

#define LOAD_SYMBOL(name) is_loaded = is_loaded && (uct_ibv.name = dlsym(verbs, "ibv_" #name));

static void load_libraries(void)
{
    if (!has_rdma_device())
        return;

    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW);
    is_loaded = verbs && (uct_ibv.query_gid_ex = dlsym(verbs, "_ibv_query_gid_ex"));
    UCT_IBV_FUNCTIONS(LOAD_SYMBOL)
    if (!is_loaded) {
        ucs_diag("the RDMA devices of this host are not used: %s; install rdma-core", dlerror());
        return;
    }
    pthread_atfork(nullptr, nullptr, unmap_devices);

    void *mlx5 = dlopen("libmlx5.so.1", RTLD_NOW);
    if (mlx5 && (uct_ibv.mlx5dv_init_obj = dlsym(mlx5, "mlx5dv_init_obj")))
        uct_ibv.mlx5dv_is_supported = dlsym(mlx5, "mlx5dv_is_supported");
}

bool uct_ibv_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_libraries);
    return is_loaded;
}
