// The log, the profile and the counters.
#include <common/harness.h>

extern "C" {
#include <ucs/debug/log.h>
#include <ucs/profile/profile.h>
#include <ucs/stats/stats.h>
}

#include <thread>
#include <unistd.h>

using namespace test;

namespace
{

// The log, profile and statistics settings are process-wide.
void run_in_child(const std::function<void()> &body)
{
    EXPECT_EQ(0, Process([&](ControlSocket &) { body(); }).join());
}

bool contains(const std::string &text, const std::string &substring)
{
    return text.contains(substring);
}

} // namespace

TEST(Logging, PrintsWarningsButNotInfoAndPreservesErrno)
{
    LogCapture log;

    errno = EPIPE;
    ucs_warn("shown %d: %m", 1);
    ucs_info("hidden");
    EXPECT_EQ(EPIPE, errno);
    EXPECT_TRUE(log.count_lines() == 1 &&
                log.count_lines("Ferrule WARN shown 1: Broken pipe") == 1);
}

TEST(Logging, UntrustedTextStaysOnOneBoundedLine)
{
    LogCapture log;

    ucs_error("%s%s", "a\nb\033[2J%s%n", std::string(100000, 'x').c_str());
    EXPECT_TRUE(log.count_lines() == 1 && log.count_lines("a?b?[2J%s%nxxx") == 1 &&
                log.get_text().size() < 2000);
}

TEST(Logging, HandlersSeeMessagesNewestFirstAndMayStopThem)
{
    static std::string output;
    LogCapture log;

    ucs_log_push_handler([](auto, auto, auto, auto, auto, const char *format, va_list args) {
        char text[16];
        vsnprintf(text, sizeof(text), format, args);
        output += text;
        return UCS_LOG_FUNC_RC_STOP;
    });
    ucs_log_push_handler([](auto, auto, auto, auto, auto, const char *, va_list args) {
        output += std::to_string(va_arg(args, int));
        return UCS_LOG_FUNC_RC_CONTINUE;
    });
    ucs_error("<%d>", 7);
    for (int i = 0; i < 3; i++)
        ucs_log_pop_handler();
    ucs_error("to the stream");
    EXPECT_EQ("7<7>", output);
    EXPECT_TRUE(log.count_lines() == 1 && log.count_lines("to the stream") == 1);
}

TEST(Logging, FileNameMayHoldTheProcessId)
{
    run_in_child([] {
        TempFile file, named(file.path + "." + std::to_string(getpid()) + "%s");
        ASSERT_OK(ucs_log_set_file((file.path + ".%p%s").c_str()));
        ucs_error("filed");
        EXPECT_PRED2(contains, named.read(), "ERROR filed\n");
    });
}

TEST(Logging, ResourceExhaustionNamesTheLimit)
{
    LogCapture log;

    errno = EMFILE;
    EXPECT_EQ(UCS_ERR_EXCEEDS_LIMIT, ucs_fail_errno("connect"));
    errno = ENOMEM;
    EXPECT_EQ(UCS_ERR_NO_MEMORY, ucs_fail_errno("connect"));
    EXPECT_TRUE(log.count_lines("ulimit -n") == 1 && log.count_lines("ulimit -v") == 1);
}

TEST(Status, EachHasItsOwnText)
{
    std::map<std::string, int> texts;

    for (int status = UCS_INPROGRESS; status >= UCS_ERR_CONNECTION_RESET; status--)
        EXPECT_EQ(1, ++texts[ucs_status_string(ucs_status_t(status))]) << status;
    EXPECT_STRNE("", ucs_status_string(ucs_status_t(-77)));
}

TEST(Profile, IsDisabledByDefault)
{
    EXPECT_EQ(0, ucs_profile_begin());
    EXPECT_FALSE(ucs_is_instrumented());
}

TEST(Profile, SummarySumsEachScopeOverThreads)
{
    TempFile file;

    run_in_child([&] {
        ASSERT_OK(ucs_profile_configure(UCS_PROFILE_SUMMARY, file.path.c_str()));
        auto record_scopes = [] {
            for (int i = 0; i < 1000; i++)
                ucs_profile_end("copy", ucs_profile_begin(), 3);
        };
        std::thread other(record_scopes);
        record_scopes();
        other.join();
        ucs_profile_write();
    });
    std::istringstream row(file.read().substr(file.read().find("\ncopy ")));
    std::string name;
    size_t count, time, bytes;
    row >> name >> count >> time >> time >> bytes;
    EXPECT_TRUE(count == 2000 && bytes == 6000);
}

TEST(Profile, TraceIsJsonWithAnEventForEachScope)
{
    for (int count : {0, 3}) {
        TempFile file;
        run_in_child([&] {
            ASSERT_OK(ucs_profile_configure(UCS_PROFILE_TRACE, file.path.c_str()));
            for (int i = 0; i < count; i++)
                ucs_profile_end("copy", ucs_profile_begin(), i);
            ucs_profile_write();
        });
        std::string check = "import json, sys; events = json.load(sys.stdin)['traceEvents']; "
                            "assert [(e['name'], e['ph'], e['args']['bytes'], e['dur'] >= 0) for e "
                            "in events] == [('copy', 'X', i, True) for i in range(" +
                            std::to_string(count) + ")]";
        EXPECT_EQ(0, system(("python3 -c \"" + check + "\" <" + file.path).c_str()));
    }
}

TEST(Counters, AreWrittenToAFileOneLinePerObject)
{
    TempFile file;

    run_in_child([&] {
        ucs_stats_t stats = {};
        ASSERT_OK(ucs_stats_configure(("FILE:" + file.path).c_str()));
        EXPECT_TRUE(ucs_is_instrumented());
        ucs_stats_update(&stats, "first", UCS_OP_PUT, 5);
        ucs_stats_report(&stats, "first");
        ucs_stats_update(&stats, "second", UCS_OP_PUT, 6);
        ucs_stats_update(&stats, "second", UCS_OP_FLUSH, 0);
        ucs_stats_report(&stats, "second");
    });
    EXPECT_EQ("# counters of first: put=1 (5 bytes)\n"
              "# counters of second: put=2 (11 bytes) flush=1 (0 bytes)\n",
              file.read());
}
