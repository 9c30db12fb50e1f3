#include <common/process.h>

#include <gtest/gtest.h>

#include <chrono>
#include <dirent.h>
#include <fcntl.h>
#include <fstream>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <system_error>
#include <unistd.h>

namespace test
{

static void check_errno(bool succeeded, const char *operation)
{
    if (!succeeded)
        throw std::system_error(errno, std::generic_category(), operation);
}

void spin_until(const std::function<bool()> &done, const std::function<void()> &step)
{
    static const char *const timeout_seconds = getenv("FERRULE_TEST_WAIT_TIMEOUT");
    auto deadline = std::chrono::steady_clock::now() +
                    std::chrono::seconds(timeout_seconds ? std::stoi(timeout_seconds) : 60);
    while (!done()) {
        if (std::chrono::steady_clock::now() > deadline)
            throw std::runtime_error(
                "timeout: the condition was not met within FERRULE_TEST_WAIT_TIMEOUT");
        step();
    }
}

ControlSocket::~ControlSocket()
{
    close(fd);
}

void ControlSocket::send(const Bytes &message) const
{
    Bytes framed(sizeof(size_t));
    size_t length = message.size();
    memcpy(framed.data(), &length, sizeof(length));
    framed.insert(framed.end(), message.begin(), message.end());
    check_errno(::send(fd, framed.data(), framed.size(), MSG_NOSIGNAL) == ssize_t(framed.size()),
                "send on the control socket");
}

bool ControlSocket::is_readable(int timeout_ms) const
{
    pollfd event = {.fd = fd, .events = POLLIN};
    return poll(&event, 1, timeout_ms) > 0;
}

Bytes ControlSocket::receive(const std::function<void()> &step) const
{
    auto read_all = [this](void *buffer, size_t length) {
        if (length && recv(fd, buffer, length, MSG_WAITALL) != ssize_t(length))
            throw std::runtime_error("the other process closed the control socket");
    };
    size_t length;

    spin_until([&] { return is_readable(step ? 0 : 100); }, step ? step : [] {});
    read_all(&length, sizeof(length));
    Bytes message(length);
    read_all(message.data(), length);
    return message;
}

static int count_failures()
{
    const testing::TestInfo *test = testing::UnitTest::GetInstance()->current_test_info();
    int count = 0;
    for (int i = 0; test && i < test->result()->total_part_count(); i++)
        count += test->result()->GetTestPartResult(i).failed();
    return count;
}

[[noreturn]] static void run_child(const std::function<void(ControlSocket &)> &body, int socket)
{
    ControlSocket parent(socket);
    int inherited_failures = count_failures();

    try {
        body(parent);
    } catch (const std::exception &error) {
        ADD_FAILURE() << "in a child: " << error.what();
    }
    fflush(nullptr);
    _exit(count_failures() > inherited_failures);
}

Process::Process(const std::function<void(ControlSocket &)> &body) : ControlSocket(-1)
{
    int sockets[2];
    check_errno(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0, "socketpair");
    fflush(nullptr); // or the child would print what is buffered a second time
    check_errno((pid = fork()) >= 0, "fork");
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(sockets[0]);
        run_child(body, sockets[1]);
    }
    close(sockets[1]);
    fd = sockets[0];
}

Process::~Process()
{
    if (result < 0) {
        kill(pid, SIGKILL);
        waitpid(pid, nullptr, 0);
    }
}

void Process::send_signal(int number) const
{
    siginfo_t info;
    if (result < 0 && kill(pid, number) == 0 && (number == SIGKILL || number == SIGSTOP))
        waitid(P_PID, pid, &info, WEXITED | WNOWAIT | (number == SIGSTOP ? WSTOPPED : 0));
}

int Process::join(const std::function<void()> &step)
{
    auto has_exited = [this] {
        int status;
        if (result < 0 && waitpid(pid, &status, WNOHANG) == pid)
            result = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
        return result >= 0;
    };
    spin_until(has_exited, step ? step : [] { usleep(500); });
    return result;
}

// The stream is replaced, not the descriptor, so that a sanitizer's report still shows.
LogCapture::LogCapture() : original(stderr), file(fdopen(memfd_create("log", MFD_CLOEXEC), "a+"))
{
    check_errno(file != nullptr, "fdopen");
    check_errno(setvbuf(file, nullptr, _IONBF, 0) == 0, "setvbuf");
    stderr = file;
}

LogCapture::~LogCapture()
{
    stderr = original;
    if (testing::Test::HasFailure() || std::uncaught_exceptions())
        fputs(get_text().c_str(), stderr);
    fclose(file);
}

std::string LogCapture::get_text() const
{
    std::string all;
    char part[4096];
    for (ssize_t length; (length = pread(fileno(file), part, sizeof(part), off_t(all.size()))) > 0;)
        all.append(part, length);
    return all;
}

std::string LogCapture::take_text()
{
    std::string all = get_text();
    check_errno(ftruncate(fileno(file), 0) == 0, "ftruncate");
    return all;
}

size_t LogCapture::count_lines(const std::string &substring) const
{
    std::istringstream lines(get_text());
    size_t found = 0;
    for (std::string line; std::getline(lines, line);)
        found += line.contains(substring);
    return found;
}

static void set_environment(const char *name, const char *value)
{
    if (value)
        setenv(name, value, 1);
    else
        unsetenv(name);
}

ScopedEnv::ScopedEnv(const char *name, const char *value) : key(name)
{
    const char *old = getenv(name);
    was_set = old != nullptr;
    old_value = old ? old : "";
    set_environment(name, value);
}

ScopedEnv::~ScopedEnv()
{
    set_environment(key.c_str(), was_set ? old_value.c_str() : nullptr);
}

TempFile::TempFile(const std::string &given_path) : path(given_path)
{
    if (path.empty()) {
        path = testing::TempDir() + "ferrule-XXXXXX";
        check_errno(close(mkstemp(path.data())) == 0, "mkstemp");
    }
}

TempFile::~TempFile()
{
    unlink(path.c_str());
}

std::string TempFile::read() const
{
    std::string text;
    std::getline(std::ifstream(path), text, '\0');
    return text;
}

void TempFile::write(const std::string &text) const
{
    std::ofstream(path) << text;
}

size_t get_resident_bytes()
{
    size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return pages * sysconf(_SC_PAGESIZE);
}

size_t count_open_fds()
{
    DIR *directory = opendir("/proc/self/fd");
    check_errno(directory != nullptr, "opendir");
    size_t count = 0;
    while (const dirent *entry = readdir(directory))
        count += entry->d_name[0] != '.';
    closedir(directory);
    return count - 1;
}

} // namespace test
