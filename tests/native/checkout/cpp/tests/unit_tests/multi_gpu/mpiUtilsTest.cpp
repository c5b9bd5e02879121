#include <csignal>
#include <cstdlib>
#include <gtest/gtest.h>
#include <mpi.h>

static int rank;

// The variable names the rank on which a fault is planted.
static bool planted(char const* variable) {
    char const* value = std::getenv(variable);
    return value && std::atoi(value) == rank;
}

TEST(Ranks, AreFourInOneWorld) {
    int sum = 0;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    EXPECT_EQ(sum, 0 + 1 + 2 + 3);
}

TEST(Ranks, AreHealthy) {
    if (planted("CRASHING_RANK")) std::raise(SIGSEGV);
    EXPECT_FALSE(planted("FAILING_RANK")) << "a planted failure";
}

TEST(Ranks, DISABLED_WouldFail) { FAIL(); }

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    testing::InitGoogleTest(&argc, argv);
    int status = RUN_ALL_TESTS();
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return status;
}
