// CUDA as an application uses it: the mock driver, or the host's with FERRULE_TEST_GPU=real.
#ifndef TEST_CUDA_H
#define TEST_CUDA_H

#include <gpu/cuda_mock.h>
#include <window/ranks.h>

namespace test
{

bool is_real_gpu();

// Loads the driver and makes the primary context of GPU 0 current in this thread.
void start_cuda();

void *find_driver_symbol(const char *name);
#define DRIVER(name) reinterpret_cast<decltype(name) *>(test::find_driver_symbol(#name))

// `target` and `source` may be host or GPU memory.
void upload(void *target, const Bytes &bytes);
Bytes download(const void *source, size_t length);

// Memory on the current GPU, or else on the host.
class Buffer
{
public:
    explicit Buffer(const Bytes &bytes, bool on_gpu = true);
    Buffer(const Buffer &) = delete;
    ~Buffer();

    Bytes get_bytes() const
    {
        return download(data, size);
    }

    uint8_t *data;
    const size_t size;

private:
    Bytes host;
};

// Each rank initializes CUDA after creating its worker, as many programs do.
class GpuTest : public MultiRankTest
{
protected:
    void run_with_cuda(unsigned count, const std::function<void(Rank &)> &body,
                       int last_exit_code = 0)
    {
        run(
            count,
            [&](Rank &self) {
                start_cuda();
                body(self);
            },
            last_exit_code);
    }
};

#define REQUIRE_CUDA_MOCK()  \
    if (test::is_real_gpu()) \
    GTEST_SKIP() << "counting or failing driver calls needs the CUDA mock"

} // namespace test

#endif
