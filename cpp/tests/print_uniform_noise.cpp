// Prints one image's uniform noise for the Python tests. Arguments: DISTRIBUTION SEED INDEX Z_DIM TRUNCATION.
#include <cstdio>
#include <string>
#include <vector>

#include "../src/noise.hpp"

int main(int argc, char** argv) {
    using cgan::detail::Distribution;
    if (argc != 6) return 2;
    const auto distribution = std::string(argv[1]) == "uniform" ? Distribution::uniform : Distribution::uniform01;
    std::vector<float> z(std::stoul(argv[4]));
    generate_noise(distribution, std::stoull(argv[2]), std::stoull(argv[3]), 1, z.size(), std::stod(argv[5]), z.data());
    for (float value : z) std::printf("%.9g\n", value);
}
