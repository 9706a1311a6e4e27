// Runs the graphs that `o3d-lepard export -o FILE.onnx` writes. Needs C++20 and ONNX Runtime 1.24 or later.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace o3d_lepard {

using Point = std::array<double, 3>;
using Points = std::span<const Point>;
using Pose = std::array<std::array<double, 4>, 4>;  // by rows

struct Pair {
  Points source, target;
  double inlier_distance = 0;  // only for an estimation graph, where row k of both is one match
};

struct Match {
  Point source, target;
  float confidence;
};

// What a graph does not give stays as it is here.
struct Result {
  Pose transformation{{{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 1}}};
  float confidence = 0;
  bool trusted = false;
  std::vector<Match> matches;
  std::vector<float> inlier_probabilities;
};

enum class Device { automatic, cpu, cuda };

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Calls from several threads are safe, and take turns.
class Graph {
 public:
  // With no number of threads, ONNX Runtime takes all cores.
  explicit Graph(const std::filesystem::path& file, Device device = Device::automatic, int threads = 0) {
    if (!std::filesystem::is_regular_file(file)) throw Error("there is no graph file " + file.string());
    if (device != Device::cpu) {
      try {
        start(file, true, threads);
        return;
      } catch (const Ort::Exception& error) {
        cuda_obstacle_ = error.what();
      }
    }
    try {
      start(file, false, threads);
    } catch (const Ort::Exception& error) {
      throw Error("cannot load " + file.string() + ": " + error.what());
    }
    if (device == Device::cuda) throw Error("CUDA does not work here: " + cuda_obstacle_);
  }

  Device device() const { return pinned_ ? Device::cuda : Device::cpu; }
  const std::string& cuda_obstacle() const { return cuda_obstacle_; }
  std::size_t batch() const { return std::max<std::size_t>(batch_, 1); }

  Result run(Points source, Points target, double inlier_distance = 0) {
    return run(std::array{Pair{source, target, inlier_distance}})[0];
  }

  // Any number of pairs, a batch at a time.
  std::vector<Result> run(std::span<const Pair> pairs) try {
    const std::scoped_lock lock(running_);
    std::vector<Result> results;
    for (std::size_t first = 0; first < pairs.size(); first += batch())
      run_batch(pairs.subspan(first, std::min(batch(), pairs.size() - first)), results);
    return results;
  } catch (const Ort::Exception& error) {
    throw Error(std::string("ONNX Runtime failed: ") + error.what());
  }

 private:
  static constexpr std::size_t kFormatVersion = 1, kSmallestBucket = 4096, kCentreSample = 4096;

  // The tensors for one size of input. They keep their addresses, so that CUDA can replay a recorded run.
  struct Bucket {
    std::vector<Ort::Value> pinned;
    std::map<std::string, Ort::Value> tensors;
    Ort::IoBinding binding;
    std::size_t rows;

    template <class T = float>
    std::span<T> of(const std::string& name, std::size_t pair, std::size_t batch) {
      const auto found = tensors.find(name);
      if (found == tensors.end()) return {};
      const std::size_t size = found->second.GetTensorTypeAndShapeInfo().GetElementCount() / batch;
      return {found->second.GetTensorMutableData<T>() + pair * size, size};
    }
  };

  static Ort::Env& environment() {
    static Ort::Env shared = [] {
#ifndef _WIN32
      setenv("ORT_DISABLE_TELEMETRY", "1", 1);
#endif
      Ort::Env created(ORT_LOGGING_LEVEL_FATAL, "o3d_lepard");  // its errors come as exceptions
      created.DisableTelemetryEvents();
      return created;
    }();
    return shared;
  }

  void start(const std::filesystem::path& file, bool on_cuda, int threads) {
    buckets_.clear();
    pinned_.reset();
    Ort::Env& env = environment();
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(threads).AddConfigEntry("session.force_spinning_stop", "1");
    if (on_cuda) {
      Ort::CUDAProviderOptions cuda;
      cuda.Update({{"use_tf32", "0"}, {"enable_cuda_graph", "1"}});  // TF32 is too coarse for geometry
      options.AppendExecutionProvider_CUDA_V2(*cuda);
    } else {
      options.DisableMemPattern();  // it would keep a plan for every size of input
    }
    session_ = Ort::Session(env, file.c_str(), options);
    read_metadata(file);
    if (!on_cuda) return;
    pinned_.emplace(session_, Ort::MemoryInfo("CudaPinned", OrtDeviceAllocator, 0, OrtMemTypeCPUOutput));
    execute(bucket_for(kSmallestBucket));  // only a run shows that the kernels suit the card
  }

  void read_metadata(const std::filesystem::path& file) {
    const auto text = [&](const std::string& key) {
      Ort::AllocatorWithDefaultOptions allocator;
      const auto value = session_.GetModelMetadata().LookupCustomMetadataMapAllocated(
          ("o3d_lepard." + key).c_str(), allocator);
      if (!value) throw Error(file.string() + " is not a graph from o3d-lepard export");
      return std::string(value.get());
    };
    if (std::stoul(text("format_version")) > kFormatVersion)
      throw Error(file.string() + " has format version " + text("format_version") +
                  "; update o3d_lepard.hpp");
    takes_matches_ = text("kind") == "estimation";
    batch_ = std::stoul(text("batch"));
    fewest_rows_ = std::stoul(text("fewest_rows"));
    most_rows_ = std::stoul(text("most_rows"));
    largest_coordinate_ = std::stod(text("largest_coordinate"));
  }

  Bucket& bucket_for(std::size_t rows) {
    rows = pinned_ ? std::bit_ceil(std::max(rows, kSmallestBucket)) : rows;
    if (const auto found = buckets_.find(rows); found != buckets_.end()) return found->second;
    if (!pinned_) buckets_.clear();
    Bucket bucket{{}, {}, Ort::IoBinding(session_), rows};
    const auto inputs = session_.GetInputNames(), outputs = session_.GetOutputNames();
    for (std::size_t k = 0; k < inputs.size(); ++k)
      bucket.binding.BindInput(inputs[k].c_str(),
                               add_tensor(bucket, inputs[k], session_.GetInputTypeInfo(k)));
    for (std::size_t k = 0; k < outputs.size(); ++k)
      bucket.binding.BindOutput(outputs[k].c_str(),
                                add_tensor(bucket, outputs[k], session_.GetOutputTypeInfo(k)));
    return buckets_.emplace(rows, std::move(bucket)).first->second;
  }

  Ort::Value& add_tensor(Bucket& bucket, const std::string& name, const Ort::TypeInfo& info) {
    const auto type = info.GetTensorTypeAndShapeInfo().GetElementType();
    auto shape = info.GetTensorTypeAndShapeInfo().GetShape();
    std::ranges::replace(shape, -1, static_cast<int64_t>(bucket.rows));
    Ort::AllocatorWithDefaultOptions plain;
    OrtAllocator* allocator =
        pinned_ ? static_cast<OrtAllocator*>(*pinned_) : static_cast<OrtAllocator*>(plain);
    auto tensor = Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), type);
    void* data = tensor.GetTensorMutableRawData();
    const std::size_t bytes = tensor.GetTensorSizeInBytes();
    std::fill_n(static_cast<char*>(data), bytes, 0);
    if (pinned_) {
      // The GPU addresses pinned memory as its own, so neither side needs a copy, or CUDA's headers.
      bucket.pinned.push_back(std::move(tensor));
      const Ort::MemoryInfo on_device("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault);
      tensor = Ort::Value::CreateTensor(on_device, data, bytes, shape.data(), shape.size(), type);
    }
    return bucket.tensors.emplace(name, std::move(tensor)).first->second;
  }

  void execute(Bucket& bucket) {
    Ort::RunOptions options;
    options.AddConfigEntry("gpu_graph_id", std::to_string(std::bit_width(bucket.rows)).c_str());
    session_.Run(options, bucket.binding);
    bucket.binding.SynchronizeOutputs();
  }

  bool is_usable(const Point& p) const {
    return std::abs(p[0]) + std::abs(p[1]) + std::abs(p[2]) < largest_coordinate_;
  }

  // The median of a sample, which far strays cannot move. Throws if the cloud cannot be used.
  Point checked_centre(Points cloud, const std::string& name) const {
    if (cloud.size() > most_rows_)
      throw Error(name + " has more than " + std::to_string(most_rows_) + " points; thin it first");
    const std::size_t usable = std::ranges::count_if(cloud, [&](const Point& p) { return is_usable(p); });
    if (usable < fewest_rows_)
      throw Error(name + " has " + std::to_string(usable) + " finite points, and needs " +
                  std::to_string(fewest_rows_));
    std::vector<Point> sample;
    std::size_t seen = 0;
    for (const Point& point : cloud)
      if (is_usable(point) && seen++ % (usable / kCentreSample + 1) == 0) sample.push_back(point);
    if (std::ranges::all_of(cloud, [&](const Point& p) { return p == sample[0] || !is_usable(p); }))
      throw Error("all the points of " + name + " are the same point");
    // A pile of equal rows, such as a depth camera's zeros, counts once.
    std::ranges::sort(sample);
    sample.erase(std::unique(sample.begin(), sample.end()), sample.end());
    Point centre;
    for (int axis = 0; axis < 3; ++axis) {
      const auto middle = sample.begin() + sample.size() / 2;
      std::ranges::nth_element(sample, middle, {}, [axis](const Point& p) { return p[axis]; });
      centre[axis] = (*middle)[axis];
    }
    return centre;
  }

  void check_matches(const Pair& pair) const {
    if (!(pair.inlier_distance > 0 && std::isfinite(pair.inlier_distance)))
      throw Error("this graph takes matches, and needs a positive inlier distance");
    if (pair.source.size() != pair.target.size())
      throw Error("this graph takes matches, so the source and the target need the same number of rows");
    std::size_t usable = 0;
    for (std::size_t k = 0; k < pair.source.size(); ++k)
      usable += is_usable(pair.source[k]) && is_usable(pair.target[k]);
    if (usable < fewest_rows_)
      throw Error(std::to_string(usable) + " matches are finite at both ends, and a pose needs " +
                  std::to_string(fewest_rows_));
  }

  // Single precision holds map coordinates only once the centre is taken off.
  static void fill(std::span<float> tensor, Points cloud, const Point& centre) {
    auto next = tensor.begin();
    for (const Point& point : cloud)
      for (int axis = 0; axis < 3; ++axis) *next++ = static_cast<float>(point[axis] - centre[axis]);
    std::fill(next, tensor.end(), std::numeric_limits<float>::quiet_NaN());
  }

  void run_batch(std::span<const Pair> pairs, std::vector<Result>& results) {
    std::vector<std::array<Point, 2>> centres;
    std::size_t rows = 0;
    for (const Pair& pair : pairs) {
      if (takes_matches_)
        check_matches(pair);
      else if (pair.inlier_distance != 0)
        throw Error("this graph takes two clouds, and no inlier distance");
      centres.push_back(
          {checked_centre(pair.source, "the source"), checked_centre(pair.target, "the target")});
      rows = std::max({rows, pair.source.size(), pair.target.size()});
    }
    Bucket& bucket = bucket_for(rows);
    for (std::size_t k = 0; k < pairs.size(); ++k) {
      fill(bucket.of("source", k, batch()), pairs[k].source, centres[k][0]);
      fill(bucket.of("target", k, batch()), pairs[k].target, centres[k][1]);
      std::ranges::fill(bucket.of("inlier_distance", k, batch()), pairs[k].inlier_distance);
    }
    execute(bucket);
    for (std::size_t k = 0; k < pairs.size(); ++k)
      results.push_back(read_result(bucket, k, centres[k][0], centres[k][1], pairs[k].source.size()));
  }

  Result read_result(Bucket& bucket, std::size_t pair, const Point& here, const Point& there,
                     std::size_t rows) {
    const auto output = [&](const char* name) { return bucket.of(name, pair, batch()); };
    Result result;
    if (const auto pose = output("transformation"); !pose.empty())
      result.transformation = uncentred(pose, here, there);
    for (float value : output("confidence")) result.confidence = value;
    for (bool value : bucket.of<bool>("trusted", pair, batch())) result.trusted = value;
    if (const auto chances = output("inlier_probabilities"); !chances.empty())
      result.inlier_probabilities.assign(chances.begin(), chances.begin() + rows);
    const auto starts = output("source_matches"), ends = output("target_matches");
    for (float confidence : output("match_confidences")) {
      const std::size_t at = 3 * result.matches.size();
      Match& match = result.matches.emplace_back(Match{here, there, confidence});
      for (int axis = 0; axis < 3; ++axis) {
        match.source[axis] += starts[at + axis];
        match.target[axis] += ends[at + axis];
      }
    }
    std::erase_if(result.matches, [](const Match& match) { return !(match.confidence > 0); });
    return result;
  }

  static Pose uncentred(std::span<const float> centred, const Point& here, const Point& there) {
    Pose pose{};
    for (int row = 0; row < 3; ++row) {
      pose[row][3] = centred[4 * row + 3] + there[row];
      for (int column = 0; column < 3; ++column) {
        pose[row][column] = centred[4 * row + column];
        pose[row][3] -= pose[row][column] * here[column];
      }
    }
    pose[3][3] = 1;
    return pose;
  }

  Ort::Session session_{nullptr};
  std::optional<Ort::Allocator> pinned_;
  std::map<std::size_t, Bucket> buckets_;
  std::mutex running_;
  std::string cuda_obstacle_;
  bool takes_matches_ = false;
  std::size_t batch_ = 0, fewest_rows_ = 0, most_rows_ = 0;
  double largest_coordinate_ = 0;
};

}  // namespace o3d_lepard
