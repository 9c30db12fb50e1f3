// The memory limit of cgroups, and the mappings that a forked child drops.
#include <common/harness.h>

extern "C" {
#include <ucs/sys/sys.h>
}

#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <sys/mman.h>
#include <unistd.h>

namespace
{

class Sys : public testing::Test
{
protected:
    void SetUp() override
    {
        std::string pattern = std::filesystem::canonical(testing::TempDir()) / "sys_test.XXXXXX";
        ASSERT_NE(nullptr, mkdtemp(pattern.data()));
        directory = pattern;
    }

    void TearDown() override
    {
        std::filesystem::remove_all(directory);
    }

    void write_file(const std::string &name, const std::string &text)
    {
        std::filesystem::create_directories((directory / name).parent_path());
        std::ofstream(directory / name) << text;
    }

    size_t read_limit(const std::string &membership)
    {
        write_file("cgroup", membership);
        return ucs_read_cgroup_memory_limit((directory / "cgroup").c_str(), directory.c_str());
    }

    std::filesystem::path directory;
};

} // namespace

TEST_F(Sys, MemoryLimitIsTheLowestOfAV2CgroupAndItsAncestors)
{
    write_file("slurm/memory.max", "max\n");
    write_file("slurm/job:1/memory.max", "3000\n");
    write_file("slurm/job:1/step/memory.max", "4000\n");
    write_file("slurm/job:2/memory.max", "1000\n");
    EXPECT_EQ(3000U, read_limit("0::/slurm/job:1/step\n"));
    EXPECT_EQ(1000U, read_limit("0::/slurm/job:2\n"));
    EXPECT_EQ(SIZE_MAX, read_limit("0::/slurm\n"));
    write_file("memory.max", "2000\n");
    EXPECT_EQ(2000U, read_limit("0::/\n"));
    EXPECT_EQ(2000U, read_limit("0::/slurm/job:1/step\n"));
}

TEST_F(Sys, MemoryLimitIsTheLowestOfAV1MemoryCgroupAndItsAncestors)
{
    write_file("memory/memory.limit_in_bytes", "5000\n");
    write_file("memory/job/memory.limit_in_bytes", "3000\n");
    write_file("memory/job/step/memory.limit_in_bytes", "9223372036854771712\n");
    write_file("memory/other/memory.limit_in_bytes", "1000\n");
    EXPECT_EQ(3000U, read_limit("5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/\n"));
    EXPECT_EQ(5000U, read_limit("4:memory:/docker/mounted_as_the_root\n"));
    EXPECT_EQ(SIZE_MAX, read_limit("malformed\n4:memory\n"));
}

TEST_F(Sys, OnlyMatchingFilesWithNoDescriptorAreUnmapped)
{
    const char *names[] = {"uverbs1", "uverbs10", "other"};
    void *mappings[3];

    for (int index = 0; index < 3; index++) {
        write_file(names[index], "x");
        int fd = open((directory / names[index]).c_str(), O_RDONLY);
        mappings[index] = mmap(nullptr, 1, PROT_READ, MAP_SHARED, fd, 0);
        close(fd);
        ASSERT_NE(MAP_FAILED, mappings[index]);
    }
    std::ifstream other_library(directory / "uverbs10");
    ucs_unmap_closed_files((directory / "uverbs").c_str());
    EXPECT_EQ(-1, msync(mappings[0], 1, MS_ASYNC));
    for (void *mapping : {mappings[1], mappings[2]}) {
        EXPECT_EQ(0, msync(mapping, 1, MS_ASYNC));
        munmap(mapping, 1);
    }
}
