// Runs a graph on pairs of text files with x y z on each line, and prints a line of JSON for each pair.
#include <chrono>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <utility>

#include "o3d_lepard.hpp"

namespace {

using o3d_lepard::Device;
using o3d_lepard::Error;

constexpr auto kUsage =
    "usage: example GRAPH.onnx auto|cpu|cuda [--inlier-distance D] SOURCE TARGET [SOURCE TARGET ...]";

std::vector<o3d_lepard::Point> read_points(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw Error("cannot open " + path);
  std::vector<o3d_lepard::Point> points;
  for (std::string line; std::getline(file, line);) {
    std::istringstream row(line);
    std::vector<double> numbers;
    for (std::string word; row >> word;) {
      char* end;
      numbers.push_back(std::strtod(word.c_str(), &end));
      if (*end) throw Error(path + " has a line that is not numbers between spaces: " + line);
    }
    if (numbers.size() == 3)
      points.push_back({numbers[0], numbers[1], numbers[2]});
    else if (!numbers.empty())
      throw Error(path + " has a line that is not x y z: " + line);
  }
  return points;
}

void print(const o3d_lepard::Result& result, double seconds, Device device) {
  std::cout << std::setprecision(17) << std::boolalpha << R"({"transformation": [)";
  for (const char* gap = ""; const auto& row : result.transformation)
    std::cout << std::exchange(gap, ", ") << '[' << row[0] << ", " << row[1] << ", " << row[2] << ", "
              << row[3] << ']';
  const auto inliers =
      std::ranges::count_if(result.inlier_probabilities, [](float own) { return own > 0.5; });
  std::cout << std::setprecision(4) << R"(], "confidence": )" << result.confidence << R"(, "trusted": )"
            << result.trusted << R"(, "matches": )" << result.matches.size() << R"(, "inliers": )" << inliers
            << R"(, "seconds": )" << seconds << R"(, "device": ")"
            << (device == Device::cuda ? "cuda" : "cpu") << "\"}\n";
}

}  // namespace

int main(int count, char** given) try {
  const std::map<std::string, Device> devices{
      {"auto", Device::automatic}, {"cpu", Device::cpu}, {"cuda", Device::cuda}};
  const std::vector<std::string> words(given + 1, given + count);
  if (words.size() < 4 || words.size() % 2 || !devices.contains(words[1])) throw Error(kUsage);
  const bool has_distance = words[2] == "--inlier-distance";
  o3d_lepard::Graph graph(words[0], devices.at(words[1]));

  std::vector<std::vector<o3d_lepard::Point>> clouds;
  for (std::size_t k = has_distance ? 4 : 2; k < words.size(); ++k) clouds.push_back(read_points(words[k]));
  for (std::size_t k = 0; k < clouds.size();) {
    std::vector<o3d_lepard::Pair> pairs;
    for (; k < clouds.size() && pairs.size() < graph.batch(); k += 2)
      pairs.push_back({clouds[k], clouds[k + 1], has_distance ? std::atof(words[3].c_str()) : 0});
    const auto start = std::chrono::steady_clock::now();
    const auto results = graph.run(pairs);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    for (const auto& result : results) print(result, taken.count() / results.size(), graph.device());
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
