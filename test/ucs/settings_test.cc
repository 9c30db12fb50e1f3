// Parsing and printing of settings.
#include <common/harness.h>

extern "C" {
#include <ucs/config/config.h>
#include <ucs/time/time.h>
}

using namespace test;

namespace
{

struct Values {
    uint64_t size, time, number;
    bool flag;
    unsigned colour;
    const char *list;
    ucs_size_pair_t pair;
    ucs_port_range_t ports;
};

const char *const COLOURS[] = {"red", "green", nullptr};
const ucs_setting_t SETTINGS[] = {
    {"TEST_SIZE", &ucs_type_size, offsetof(Values, size), "1k", "A size."},
    {"TEST_TIME", &ucs_type_time, offsetof(Values, time), "1s", "A time."},
    {"TEST_NUMBER", &ucs_type_number, offsetof(Values, number), "1", "A number."},
    {"TEST_FLAG", &ucs_type_bool, offsetof(Values, flag), "n", "A flag."},
    {"TEST_COLOUR", &ucs_type_choice, offsetof(Values, colour), "red", "A colour.", COLOURS},
    {"TEST_LIST", &ucs_type_list, offsetof(Values, list), "all", "A list."},
    {"TEST_PAIR", &ucs_type_size_pair, offsetof(Values, pair), "auto", "A pair."},
    {"TEST_PORTS", &ucs_type_port_range, offsetof(Values, ports), "0", "Ports."},
    {}};
const ucs_setting_group_t GROUP = {.settings = SETTINGS, .size = sizeof(Values)};

class Setting : public testing::Test
{
protected:
    void SetUp() override
    {
        ASSERT_OK(read_config());
    }

    void TearDown() override
    {
        ucs_config_release(config);
        EXPECT_EQ("", log.take_text());
    }

    ucs_status_t read_config(const char *prefix = nullptr, const char *filename = nullptr)
    {
        const ucs_setting_group_t *group = &GROUP;
        ucs_config_release(config);
        config = nullptr;
        return ucs_config_read(&group, 1, prefix, filename, &config);
    }

    ucs_status_t read_file(const std::string &text)
    {
        TempFile file;
        file.write(text);
        return read_config("APP", file.path.c_str());
    }

    const Values &get_values() const
    {
        return *static_cast<const Values *>(ucs_config_get_values(config, &GROUP));
    }

    const Values &set_value(const char *name, const char *text)
    {
        EXPECT_OK(ucs_config_set(config, name, text)) << text;
        return get_values();
    }

    // Checks that each of `texts` is rejected with one log line that names the variable, and leaves
    // the value unchanged.
    void expect_rejected(const char *name, std::initializer_list<const char *> texts)
    {
        std::string old_text = ucs_config_get(config, name);
        for (const char *text : texts) {
            EXPECT_EQ(UCS_ERR_INVALID_PARAM, ucs_config_set(config, name, text)) << text;
            EXPECT_TRUE(log.count_lines() == 1 &&
                        log.count_lines(std::string("UCX_") + name + "=") == 1);
            EXPECT_EQ(old_text, ucs_config_get(config, name));
            log.take_text();
        }
    }

    ucs_config_t *config = nullptr;
    LogCapture log;
};

using Cases = std::initializer_list<std::pair<const char *, uint64_t>>;

} // namespace

TEST_F(Setting, Sizes)
{
    for (auto [text, size] : Cases{{"0", 0},
                                   {"512", 512},
                                   {"512b", 512},
                                   {"64K", 65536},
                                   {" 64 kB\r\n", 65536},
                                   {"'64KiB'", 65536},
                                   {"\" 64k \"", 65536},
                                   {"1.5m", 3 << 19},
                                   {".5G", 1 << 29},
                                   {"2t", UCS_BIT(41)},
                                   {"INF", UCS_SETTING_INF},
                                   {"Auto", UCS_SETTING_AUTO},
                                   {"", 1024}})
        EXPECT_EQ(size, set_value("TEST_SIZE", text).size) << text;
    expect_rejected("TEST_SIZE", {"-1", "k", "1,024", "1e3", "64 kilo", "1k1", "1 2", "0x10",
                                  "99999999999999999999", "9000000t", "1\n2", "'1k"});
}

TEST_F(Setting, Times)
{
    for (auto [text, time] : Cases{{"20", 20 * UCS_SEC},
                                   {"0.25s", 250 * UCS_MSEC},
                                   {"500 MS", 500 * UCS_MSEC},
                                   {"20000000.00us", 20 * UCS_SEC},
                                   {"7ns", 7},
                                   {"2m", 120 * UCS_SEC},
                                   {"1h", 3600 * UCS_SEC},
                                   {"inf", UCS_SETTING_INF}})
        EXPECT_EQ(time, set_value("TEST_TIME", text).time) << text;
    expect_rejected("TEST_TIME", {"-1s", "1k", "s", "1,5s", "1m30s", "9999999999h"});
}

TEST_F(Setting, Numbers)
{
    for (auto [text, number] :
         Cases{{"010", 10}, {"0xFFff", 65535}, {" 7 ", 7}, {"auto", UCS_SETTING_AUTO}})
        EXPECT_EQ(number, set_value("TEST_NUMBER", text).number) << text;
    expect_rejected("TEST_NUMBER", {"1.5", "-1", "1k", "0x", "0xg", "0x10000000000000000"});
}

TEST_F(Setting, FlagsAndChoices)
{
    for (auto [text, flag] : Cases{{"y", 1}, {"No", 0}, {"ON", 1}, {"off", 0}, {"1", 1}, {"0", 0}})
        EXPECT_EQ(flag, set_value("TEST_FLAG", text).flag) << text;
    expect_rejected("TEST_FLAG", {"maybe", "y n", "*", "2"});

    EXPECT_EQ(1, set_value("ucx_test_colour", " Green").colour);
    EXPECT_NE(UCS_OK, ucs_config_set(config, "TEST_COLOUR", "blue"));
    EXPECT_EQ(1, log.count_lines("expected one of red, green"));
    log.take_text();
}

TEST_F(Setting, PairsAndPorts)
{
    const ucs_size_pair_t &pair = set_value("TEST_PAIR", "8k").pair;
    EXPECT_TRUE(pair.intra == 8192 && pair.inter == 8192);
    set_value("TEST_PAIR", "Inter : 1k , intra:inf");
    EXPECT_TRUE(pair.intra == UCS_SETTING_INF && pair.inter == 1024);
    set_value("TEST_PAIR", "intra:1");
    EXPECT_TRUE(pair.intra == 1 && pair.inter == UCS_SETTING_AUTO);
    expect_rejected("TEST_PAIR", {"intra:", ":", "outer:1", "intra:1,2", "1,2"});

    const ucs_port_range_t &ports = set_value("TEST_PORTS", "20000 - 20100").ports;
    EXPECT_TRUE(ports.first == 20000 && ports.last == 20100);
    set_value("TEST_PORTS", "65535");
    EXPECT_TRUE(ports.first == 65535 && ports.last == 65535);
    expect_rejected("TEST_PORTS", {"65536", "2-1", "1-", "-1", "1-2-3", "1:2"});
}

TEST_F(Setting, Lists)
{
    for (auto [text, allows] : Cases{{"all", 1},
                                     {"eth0", 1},
                                     {"lo, ETH0", 1},
                                     {"lo eth0", 1},
                                     {"eth[0-3]", 1},
                                     {"\\eth0", 1},
                                     {"first", 1},
                                     {"^lo", 1},
                                     {"eth", 0},
                                     {"eth01", 0},
                                     {"^lo,eth*", 0},
                                     {"^ first", 0},
                                     {"^all", 0}})
        EXPECT_EQ(allows, ucs_list_setting_allows(set_value("TEST_LIST", text).list, "eth0 first"))
            << text;
    expect_rejected("TEST_LIST", {"lo,^eth0", "^^lo"});
}

TEST_F(Setting, PrefixedVariableOverridesVariableWhichOverridesFile)
{
    ScopedEnv prefixed("UCX_APP_TEST_SIZE", "1"), plain("UCX_TEST_SIZE", "2"),
        number("UCX_TEST_NUMBER", "2");

    ASSERT_OK(read_file("\xef\xbb\xbfUCX_TEST_TIME = 3ns\r\n# a comment\r\n\r\n[section]\r\n"
                        "UCX_TEST_SIZE=3\nUCX_OF_ANOTHER_LIBRARY=1\n  test_number=3"));
    EXPECT_TRUE(get_values().size == 1 && get_values().number == 2 && get_values().time == 3);
    ASSERT_OK(read_config(nullptr, "/no/such/file"));
    EXPECT_EQ(2, get_values().size);
}

TEST_F(Setting, UnreadableFileOrABadLineIsNamed)
{
    EXPECT_EQ(UCS_ERR_INVALID_PARAM, read_file("\nUCX_TEST_SIZE 3\n"));
    EXPECT_EQ(1, log.count_lines("line 2: expected UCX_NAME=value"));
    EXPECT_EQ(UCS_ERR_IO_ERROR, read_config(nullptr, "/"));
    EXPECT_EQ(1, log.count_lines("cannot read settings from /"));
    log.take_text();
}

TEST_F(Setting, MisspelledNameGetsAHintAndAnUnrelatedNameNone)
{
    for (const char *name : {"UCX_TEST_SIZ", "UCX_TEST_SIEZ", "UCX_TEST_COLOR", "UCX_test_flag"})
        ucs_config_hint(config, name);
    EXPECT_EQ(4, log.count_lines("did you mean UCX_TEST_"));
    log.take_text();
    for (const char *name : {"UCX_IB_GID_INDEX", "UCX_", "UCX_TEST"})
        ucs_config_hint(config, name);
}

TEST_F(Setting, PrintedSettingsReadBackEqualAndACloneIsIndependent)
{
    ucs_config_t *clone;
    set_value("TEST_SIZE", "3 k");
    set_value("TEST_LIST", "one\nUCX_TEST_FLAG=y");
    ASSERT_OK(ucs_config_clone(config, &clone));
    set_value("TEST_SIZE", "9");

    ucs_config_print(clone, stderr, "title",
                     ucs_config_print_flags_t(UCS_CONFIG_PRINT_CONFIG | UCS_CONFIG_PRINT_HEADER |
                                              UCS_CONFIG_PRINT_DOC));
    ucs_config_release(clone);
    EXPECT_EQ(1, log.count_lines("# A size."));
    ASSERT_OK(read_file(log.take_text()));
    EXPECT_TRUE(get_values().size == 3072 && !get_values().flag);
}
