#include <csignal>
#include <gtest/gtest.h>

TEST(Runtime, Passes) { EXPECT_EQ(2 + 2, 4); }

TEST(Runtime, Fails) { EXPECT_EQ(2 + 2, 5) << "the sum is off"; }

TEST(Runtime, Crashes) { std::raise(SIGSEGV); }

TEST(Runtime, Aborts) { std::raise(SIGABRT); }
