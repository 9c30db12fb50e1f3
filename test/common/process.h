// Child processes, log capture and scoped resources, for tests of any layer.
#ifndef TEST_PROCESS_H
#define TEST_PROCESS_H

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

namespace test
{

using Bytes = std::vector<uint8_t>;

// Calls `step` until `done` returns true. Throws after FERRULE_TEST_WAIT_TIMEOUT seconds (60 by
// default).
void spin_until(const std::function<bool()> &done, const std::function<void()> &step);

// One end of the socket pair between a test and its child process. Preserves message boundaries.
class ControlSocket
{
public:
    explicit ControlSocket(int socket) : fd(socket) {}
    ControlSocket(const ControlSocket &) = delete;
    ~ControlSocket();

    // An empty `message` serves as a synchronization event.
    void send(const Bytes &message = {}) const;
    // Calls `step`, if given, while waiting. Throws if the other end closes, or on timeout.
    Bytes receive(const std::function<void()> &step = nullptr) const;
    // Whether `receive` would return without blocking.
    bool is_readable(int timeout_ms = 0) const;

    template <typename T> void send_value(const T &value) const
    {
        const auto *bytes = reinterpret_cast<const uint8_t *>(&value);
        send(Bytes(bytes, bytes + sizeof(T)));
    }

    template <typename T> T receive_value(const std::function<void()> &step = nullptr) const
    {
        T value;
        Bytes bytes = receive(step);
        bytes.resize(sizeof(T));
        memcpy(&value, bytes.data(), sizeof(T));
        return value;
    }

protected:
    int fd;
};

// A forked child that runs `body`, which may use ASSERT and EXPECT and must make its own contexts.
// The child is killed when this object is destroyed or the parent exits.
//
//     Process peer([](ControlSocket &parent) { parent.send(Node({}).get_address()); ... });
//     ucp_ep_h ep = a->connect(peer.receive());
//     EXPECT_EQ(0, peer.join());
class Process : public ControlSocket
{
public:
    explicit Process(const std::function<void(ControlSocket &parent)> &body);
    ~Process();

    // For SIGKILL and SIGSTOP, returns after the signal has taken effect.
    void send_signal(int number = SIGKILL) const;
    // Waits for the child to exit, calling `step` if given. Returns 0 if `body` passed, 1 if it
    // failed or threw, the code that it passed to exit(), or 128 plus the terminating signal.
    int join(const std::function<void()> &step = nullptr);

    pid_t pid;

private:
    int result = -1;
};

// Captures standard error during its lifetime, also in children forked meanwhile. The destructor
// prints the text if the test has failed.
class LogCapture
{
public:
    LogCapture();
    LogCapture(const LogCapture &) = delete;
    ~LogCapture();

    std::string get_text() const;
    // Returns the captured text and clears it.
    std::string take_text();
    // Returns the number of captured lines that contain `substring`.
    size_t count_lines(const std::string &substring = "") const;

private:
    FILE *original, *file;
};

// Sets the environment variable `name` during its lifetime. A null `value` unsets it.
class ScopedEnv
{
public:
    ScopedEnv(const char *name, const char *value);
    ScopedEnv(const ScopedEnv &) = delete;
    ~ScopedEnv();

private:
    std::string key, old_value;
    bool was_set;
};

// A file that the destructor removes. An empty `given_path` creates a new, empty file.
struct TempFile {
    explicit TempFile(const std::string &given_path = "");
    TempFile(const TempFile &) = delete;
    ~TempFile();

    std::string read() const;
    void write(const std::string &text) const;

    std::string path;
};

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool IS_SANITIZED = true; // so resident memory is mostly the sanitizer's
#else
constexpr bool IS_SANITIZED = false;
#endif

// Resource usage of this process.
size_t get_resident_bytes();
size_t count_open_fds();

} // namespace test

#endif
