// Driven by test_onnxruntime.py, and built with ONNX Runtime's own C++ header: `ort_engine FLOAT32.onnx FLOAT16.onnx`.
// It makes the calls that KataGo and Lc0 make, and others that inference programs do, and prints what it learns.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>
#include <iterator>

using std::cout;
using std::vector;

const int64_t PLANES = 4, SIDE = 5, POINTS = SIDE * SIDE, GLOBALS = 3;
const char *const INPUTS[] = {"planes", "globals"}, *const OUTPUTS[] = {"policy", "value"};

std::string read_file(const char *path) {
    std::ifstream file(path, std::ios::binary);
    return std::string(std::istreambuf_iterator<char>(file), {});
}

template <typename T> vector<T> numbers(int64_t count, int period, float scale) {
    vector<T> made;
    for (int64_t i = 0; i < count; i++) made.push_back(T(float(i * i % period % 2) * scale));
    return made;
}

template <typename T> Ort::Value wrap(vector<T> &data, vector<int64_t> shape) {
    auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    return Ort::Value::CreateTensor<T>(memory, data.data(), data.size(), shape.data(), shape.size());
}

template <typename T> void print(const char *label, const T *data, size_t count) {
    cout << label << ":";
    for (size_t i = 0; i < count; i++) cout << " " << float(data[i]);
    cout << "\n";
}

void print(const char *label, const Ort::Value &value) {
    auto info = value.GetTensorTypeAndShapeInfo();
    print("shape", info.GetShape().data(), info.GetDimensionsCount());
    print(label, value.GetTensorData<float>(), info.GetElementCount());
}

void print(const char *name, const Ort::TypeInfo &type) {
    auto info = type.GetTensorTypeAndShapeInfo();
    cout << name << ": " << type.GetONNXType() << " " << info.GetElementType();
    for (int64_t extent : info.GetShape()) cout << " " << extent;
    for (const char *symbol : info.GetSymbolicDimensions()) cout << " '" << symbol << "'";
    cout << "\n";
}

void describe(const Ort::Session &session) {
    Ort::AllocatorWithDefaultOptions allocator;
    for (size_t i = 0; i < session.GetInputCount(); i++)
        print(session.GetInputNameAllocated(i, allocator).get(), session.GetInputTypeInfo(i));
    for (size_t i = 0; i < session.GetOutputCount(); i++)
        print(session.GetOutputNameAllocated(i, allocator).get(), session.GetOutputTypeInfo(i));
    Ort::ModelMetadata metadata = session.GetModelMetadata();
    cout << "metadata: " << metadata.GetProducerNameAllocated(allocator).get() << ", "
         << metadata.GetGraphNameAllocated(allocator).get() << ", " << metadata.GetDescriptionAllocated(allocator).get()
         << ", " << metadata.GetVersion() << ", " << !metadata.LookupCustomMetadataMapAllocated("absent", allocator);
    for (auto &key : metadata.GetCustomMetadataMapKeysAllocated(allocator))
        cout << ", " << key.get() << "=" << metadata.LookupCustomMetadataMapAllocated(key.get(), allocator).get();
    cout << "\n";
}

// Each evaluator thread has a session, from bytes, and runs batches of any size.
void like_katago(Ort::Env &env, const std::string &model) {
    auto evaluate = [&](int64_t rows) {
        Ort::Session session(env, model.data(), model.size(), Ort::SessionOptions());
        auto planes = numbers<float>(rows * PLANES * POINTS, 7, 1), globals = numbers<float>(rows * GLOBALS, 5, 0.3f);
        Ort::Value inputs[] = {wrap(planes, {rows, PLANES, SIDE, SIDE}), wrap(globals, {rows, GLOBALS})};
        return session.Run(Ort::RunOptions{nullptr}, INPUTS, inputs, 2, OUTPUTS, 2);
    };
    vector<std::future<vector<Ort::Value>>> threads;
    for (int64_t rows = 1; rows <= 3; rows++) threads.push_back(std::async(std::launch::async, evaluate, rows));
    for (auto &thread : threads) {
        vector<Ort::Value> outputs = thread.get();
        print("policy", outputs[0]);
        print("value", outputs[1]);
    }
}

// There is a session for each of several fixed batch sizes, and the outputs are bound to the engine's own buffers.
template <typename T> void like_lc0(Ort::Env &env, const std::string &model, const char *label) {
    for (int64_t rows : {2, 4}) {
        Ort::SessionOptions options;
        options.SetIntraOpNumThreads(1).SetGraphOptimizationLevel(ORT_ENABLE_ALL).SetExecutionMode(ORT_SEQUENTIAL);
        Ort::ThrowOnError(Ort::GetApi().AddFreeDimensionOverrideByName(options, "batch", rows));
        Ort::Session session(env, model.data(), model.size(), options);
        print("input", session.GetInputTypeInfo(0));
        auto planes = numbers<T>(rows * PLANES * POINTS, 11, 1), globals = numbers<T>(rows * GLOBALS, 5, 0.5f);
        vector<T> policy(rows * POINTS);
        Ort::IoBinding binding(session);
        binding.BindOutput("policy", wrap(policy, {rows, POINTS}));
        binding.BindInput("planes", wrap(planes, {rows, PLANES, SIDE, SIDE}));
        binding.BindInput("globals", wrap(globals, {rows, GLOBALS}));
        binding.SynchronizeInputs();
        session.Run(Ort::RunOptions(), binding);
        binding.SynchronizeOutputs();
        print(label, policy.data(), policy.size());
    }
}

// A session from a path, with tensors that the library allocates.
void like_others(Ort::Env &env, const char *path) {
    Ort::SessionOptions options;
    options.AddConfigEntry("session.intra_op.allow_spinning", "0").DisableMemPattern();
    cout << "entry: " << options.Clone().GetConfigEntry("session.intra_op.allow_spinning") << "\n";
    Ort::Session session(env, std::filesystem::path(path).c_str(), options);
    describe(session);
    auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    Ort::Allocator allocator(session, memory);
    Ort::IoBinding binding(session);
    for (const char *name : OUTPUTS) binding.BindOutput(name, memory);
    for (size_t i = 0; i < 2; i++) {
        vector<int64_t> shape = session.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetShape();
        shape[0] = 2;
        auto input = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
        std::fill_n(input.GetTensorMutableData<float>(), input.GetTensorSizeInBytes() / 4, 0.25f);
        input.At<float>(vector<int64_t>(shape.size(), 1)) = 2;
        binding.BindInput(INPUTS[i], input);
    }
    for (int run = 0; run < 2; run++) session.Run(Ort::RunOptions(), binding);
    for (size_t i = 0; i < 2; i++) print(binding.GetOutputNames()[i].c_str(), binding.GetOutputValues()[i]);
    try {
        binding.ClearBoundInputs();
        session.Run(Ort::RunOptions(), binding);
    } catch (const Ort::Exception &) {
        cout << "without inputs: refused\n";
    }
}

int main(int count, char **arguments) try {
    if (count != 3) return 2;
    Ort::Env env(ORT_LOGGING_LEVEL_ERROR, "engine");
    env.DisableTelemetryEvents();
    like_katago(env, read_file(arguments[1]));
    like_lc0<float>(env, read_file(arguments[1]), "policy");
    like_lc0<Ort::Float16_t>(env, read_file(arguments[2]), "float16");
    like_others(env, arguments[1]);
    cout << "unread input: " << std::string(std::istreambuf_iterator<char>(std::cin), {}) << "\n";
} catch (const Ort::Exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}
