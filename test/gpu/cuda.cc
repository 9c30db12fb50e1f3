#include <gpu/cuda.h>

#include <dlfcn.h>

namespace test
{

static void require_cuda_success(int result, const char *call)
{
    if (result)
        throw std::runtime_error(std::string(call) + ": CUDA error " + std::to_string(result));
}

bool is_real_gpu()
{
    const char *variable = getenv("FERRULE_TEST_GPU");
    return variable && !strcmp(variable, "real");
}

void *find_driver_symbol(const char *name)
{
    static void *driver = dlopen(is_real_gpu() ? "libcuda.so.1" : CUDA_MOCK_PATH, RTLD_NOW);
    void *function = driver ? dlsym(driver, name) : nullptr;

    if (!function)
        throw std::runtime_error(dlerror());
    return function;
}

void start_cuda()
{
    void *context;

    require_cuda_success(DRIVER(cuInit)(0), "cuInit");
    require_cuda_success(DRIVER(cuDevicePrimaryCtxRetain)(&context, 0), "cuDevicePrimaryCtxRetain");
    require_cuda_success(DRIVER(cuCtxPushCurrent_v2)(context), "cuCtxPushCurrent");
}

static void copy_memory(void *target, const void *source, size_t length)
{
    require_cuda_success(DRIVER(cuMemcpyAsync)(target, source, length, nullptr), "cuMemcpyAsync");
    require_cuda_success(DRIVER(cuStreamSynchronize)(nullptr), "cuStreamSynchronize");
}

void upload(void *target, const Bytes &bytes)
{
    copy_memory(target, bytes.data(), bytes.size());
}

Bytes download(const void *source, size_t length)
{
    Bytes bytes(length);
    copy_memory(bytes.data(), source, length);
    return bytes;
}

Buffer::Buffer(const Bytes &bytes, bool on_gpu) : size(bytes.size()), host(on_gpu ? 0 : size)
{
    void *memory = host.data();

    if (on_gpu)
        require_cuda_success(DRIVER(cuMemAlloc_v2)(&memory, size), "cuMemAlloc");
    upload(data = static_cast<uint8_t *>(memory), bytes);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver
Buffer::~Buffer()
{
    if (host.empty())
        DRIVER(cuMemFree_v2)(data);
}

} // namespace test
