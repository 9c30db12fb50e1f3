// Fault injection in the mlx5 model.
#ifndef TEST_IB_MODEL_H
#define TEST_IB_MODEL_H

#include <common/harness.h>
#include <mlx5_model/control.h>

#define REQUIRE_MODEL()             \
    if (!getenv(MLX5_MODEL_SOCKET)) \
    GTEST_SKIP() << "needs contrib/with-mlx5-model"

namespace test
{

// Runs the control command `command`, and `undo_command` in the destructor.
class ScopedFault
{
public:
    ScopedFault(const char *command, const char *undo_command) : undo(undo_command)
    {
        mlx5_model_control(command);
    }
    ScopedFault(const ScopedFault &) = delete;
    ~ScopedFault()
    {
        mlx5_model_control(undo);
    }

private:
    const char *undo;
};

// Returns the number of protection domains, memory regions and queues of all processes.
inline int count_model_objects()
{
    return std::stoi(mlx5_model_control("count_objects"));
}

} // namespace test

#endif
