#include <fstream>
#include <gtest/gtest.h>

TEST(Common, ReadsTheGeneratedData) {
    std::string architectures;
    std::ifstream(DATA "/multi_lora/architectures.txt") >> architectures;
    EXPECT_EQ(architectures, "80-real;90-real");
}

TEST(Common, Skips) { GTEST_SKIP() << "not on this machine"; }

TEST(Common, DISABLED_WouldFail) { FAIL(); }
