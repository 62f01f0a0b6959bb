// The part of CUDA's driver API that IREE and our runtime use, for an sm_89 and an sm_90. A stream does
// no work until something waits for it, so a missing wait gives a wrong answer. `standin_*` functions
// let tests read the counters and plant failures, and STANDIN_SKIP names a function to do nothing.
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <sstream>

#include "machine.h"

namespace {

enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  INVALID_PTX = 218,
  NOT_FOUND = 500,
  LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801,
};
struct Refusal {
  Status status;
  std::string reason;
};

constexpr int DEVICES = 2, DEFAULT_SHARED_BYTES = 48 << 10;
constexpr u64 WRITE_COMBINED = 4;

struct Context {
  int device, architecture, most_shared_bytes;
};
struct Function {
  const Kernel* kernel;
  Context* context;
  u32 most_dynamic_shared_bytes;
};
struct LoadedModule {
  Module module;
  std::map<std::string, Function> functions;
  std::vector<u64> variables;
};
// Never freed, since an event may outlive it.
struct Stream {
  Context* context;
  std::deque<std::function<void()>> pending = {};
  u64 submitted = 0;

  u64 finished() const { return submitted - pending.size(); }
};
struct KernelNode {
  Function* function;
  std::array<u32, 3> grid, block;
  u32 shared_bytes;
  void** arguments;
};
// Only a chain. Each node submits itself to a stream.
using Graph = std::vector<std::function<void(Stream*)>>;
struct Pool {
  int device;
};
struct Event {
  Stream* stream = nullptr;
  u64 after = 0;  // So many of the stream's tasks.
  std::shared_ptr<std::chrono::steady_clock::time_point> time = {};
};

// Never destroyed: IREE's threads outlive `main`.
struct Driver {
  std::recursive_mutex lock;
  Context contexts[DEVICES] = {{0, 89, 99 << 10}, {1, 90, 227 << 10}};
  Stream default_streams[DEVICES] = {{&contexts[0]}, {&contexts[1]}};
  std::set<Stream*> streams = {&default_streams[0], &default_streams[1]};
  Allocations allocations;
  u64 used_bytes = 0, locked_bytes = 0, capacity = 4ull << 30;
  std::map<std::string, u64> counts;
  std::map<std::string, int> planted;  // By function: how many calls succeed before one fails.
  std::vector<std::string> launches, refusals;
}& driver = *new Driver;
thread_local std::vector<Context*> context_stack;

void require(bool holds, Status status, const char* reason) {
  if (!holds) throw Refusal{status, reason};
}

Context* current() {
  require(!context_stack.empty(), INVALID_CONTEXT, "this thread has no current context");
  return context_stack.back();
}

Context* context_of(int device) {
  require(device >= 0 && device < DEVICES, INVALID_DEVICE, "no such device");
  return &driver.contexts[device];
}

void require_current(Stream* stream) {
  require(current() == (u64(stream) > 2 ? stream->context : current()), INVALID_CONTEXT,
          "the stream is of another context than the current one");
}

Stream* or_default(Stream* stream) {
  return u64(stream) > 2 ? stream : &driver.default_streams[current()->device];
}

void submit(Stream* stream, std::function<void()> task) {
  stream = or_default(stream);
  stream->pending.push_back(std::move(task));
  stream->submitted++;
}

// After a fault the rest still runs, and the first fault is reported.
void run_until(Stream* stream, u64 count) {
  std::exception_ptr fault;
  context_stack.push_back(stream->context);
  while (stream->finished() < count) {
    auto task = std::move(stream->pending.front());
    stream->pending.pop_front();
    try {
      task();
    } catch (const Refusal&) {
      if (!fault) fault = std::current_exception();
    }
  }
  context_stack.pop_back();
  if (fault) std::rethrow_exception(fault);
}

void wait_for(Stream* stream) { run_until(stream, stream->submitted); }
void wait_for(const Event& event) {
  if (event.stream) run_until(event.stream, event.after);
}
void wait_for(Context* context) {
  for (Stream* stream : std::set(driver.streams))
    if (stream->context == context) wait_for(stream);
}

u64 allocate(u64 bytes, int device) {
  require(bytes, INVALID_VALUE, "an allocation of no bytes");
  require(bytes <= driver.capacity && driver.used_bytes + bytes <= driver.capacity, OUT_OF_MEMORY,
          "out of memory");
  void* memory = std::aligned_alloc(256, bytes / 256 * 256 + 256);
  require(memory, OUT_OF_MEMORY, "out of memory");
  std::memset(memory, 0xFF, bytes);  // NaNs, so that a read before any write shows.
  driver.allocations[u64(memory)] = {bytes, device};
  driver.used_bytes += bytes;
  driver.counts["allocations"]++;
  driver.counts["allocations on " + (device < 0 ? "the host" : std::to_string(device))]++;
  return u64(memory);
}

void release(u64 address) {
  auto found = driver.allocations.find(address);
  require(found != driver.allocations.end(), INVALID_VALUE, "this was not allocated");
  driver.used_bytes -= found->second.bytes;
  driver.allocations.erase(found);
  std::free((void*)address);
}

void* checked(u64 address, u64 bytes) {
  auto holder = holder_of(driver.allocations, address, bytes);
  require(holder != driver.allocations.end(), INVALID_VALUE, "a range outside any allocation");
  require(holder->second.device == EVERY_DEVICE || holder->second.device == current()->device,
          INVALID_VALUE, "a range on another device");
  return (void*)address;
}

template <class Value>
void fill(u64 address, Value value, size_t count, Stream* stream) {
  require_current(stream);
  require(address % sizeof(Value) == 0, INVALID_VALUE, "a misaligned fill");
  checked(address, count * sizeof(Value));
  submit(stream, [=] { std::fill_n((Value*)checked(address, count * sizeof(Value)), count, value); });
}

void copy(u64 to, u64 from, size_t bytes, Stream* stream) {
  require_current(stream);
  if (!bytes) return;
  checked(to, bytes), checked(from, bytes);
  submit(stream, [=] { std::memmove(checked(to, bytes), checked(from, bytes), bytes); });
}

// Memory that is not page-locked is staged at once, as the real driver does.
void upload(u64 to, const u8* from, size_t bytes, Stream* stream) {
  if (holder_of(driver.allocations, u64(from), bytes) != driver.allocations.end())
    return copy(to, u64(from), bytes, stream);
  require_current(stream);
  if (!bytes) return;
  checked(to, bytes);
  submit(stream, [=, staged = std::vector(from, from + bytes)] {
    std::memcpy(checked(to, bytes), staged.data(), bytes);
  });
}

template <class Body>
Status call(const char* name, Body body) {
  std::lock_guard<std::recursive_mutex> held(driver.lock);
  driver.counts[name]++;
  try {
    auto planted = driver.planted.find(name);
    if (planted != driver.planted.end() && !planted->second--) {
      driver.planted.erase(planted);
      return LAUNCH_FAILED;
    }
    static const char* skipped = std::getenv("STANDIN_SKIP");
    if (!skipped || std::strcmp(skipped, name)) body();
    return SUCCESS;
  } catch (const Refusal& refusal) {
    driver.refusals.push_back(std::string(name) + ": " + refusal.reason);
    std::fprintf(stderr, "CUDA stand-in: %s\n", driver.refusals.back().c_str());
    return refusal.status;
  }
}

int attribute_of(int attribute, const Context& card) {
  const std::map<int, int> known = {
      {1, 1024},                 // Threads in a block.
      {2, 1024}, {3, 1024}, {4, 64},  // And along each axis.
      {10, WARP},
      {16, 108},                 // Multiprocessors.
      {75, card.architecture / 10},
      {76, card.architecture % 10},
      {89, 1},                   // Concurrent access to managed memory.
      {97, card.most_shared_bytes},
      {113, 1},                  // Registering host memory as read-only.
      {115, 1}};                 // Memory pools.
  return known.count(attribute) ? known.at(attribute) : 0;
}

LoadedModule* load(const char* text) {
  auto loaded = std::make_unique<LoadedModule>();
  try {
    loaded->module = parse_module(text, [&](const std::vector<u8>& content) {
      loaded->variables.push_back(allocate(content.size(), current()->device));
      std::memcpy((void*)loaded->variables.back(), content.data(), content.size());
      return loaded->variables.back();
    });
  } catch (const std::exception& fault) {
    throw Refusal{INVALID_PTX, fault.what()};
  }
  int newer_by = current()->architecture - loaded->module.architecture;
  require(loaded->module.is_for_one_architecture ? !newer_by : newer_by >= 0, INVALID_PTX,
          "PTX for another card");
  for (auto& [name, kernel] : loaded->module.kernels)
    loaded->functions[name] = {&kernel, current(),
                               u32(DEFAULT_SHARED_BYTES - kernel.static_shared_bytes)};
  return loaded.release();
}

std::vector<u8> parameters_of(const KernelNode& node) {
  std::vector<u8> parameters(node.function->kernel->parameter_bytes);
  void** argument = node.arguments;
  for (auto [offset, bytes] : node.function->kernel->parameters)
    std::memcpy(&parameters[offset], *argument++, bytes);
  return parameters;
}

void launch(const KernelNode& node, const std::vector<u8>& parameters, Stream* stream) {
  const Function& function = *node.function;
  const Kernel& kernel = *function.kernel;
  auto [_, grid, block, shared_bytes, arguments] = node;
  u64 threads = u64(block[0]) * block[1] * block[2];
  require(function.context == current(), INVALID_CONTEXT, "a function of another context");
  require(grid[0] && grid[1] && grid[2], INVALID_VALUE, "an empty grid");
  require(grid[0] < 1u << 31 && grid[1] < 65536 && grid[2] < 65536, INVALID_VALUE, "a large grid");
  require(threads && threads <= u64(kernel.most_threads), INVALID_VALUE, "a bad block size");
  require(shared_bytes <= function.most_dynamic_shared_bytes, INVALID_VALUE,
          "more shared memory than the function may use");
  submit(stream, [=, &kernel] {
    Launch run{kernel, node.grid, node.block, node.shared_bytes, parameters,
               GlobalMemory(driver.allocations, current()->device)};
    try {
      run.run();
    } catch (const Fault& fault) {
      throw Refusal{LAUNCH_FAILED, fault.what()};
    }
    driver.launches.push_back(run.report());
  });
}

void record(Event* event, Stream* stream) {
  auto time = event->time = std::make_shared<std::chrono::steady_clock::time_point>();
  submit(stream, [=] { *time = std::chrono::steady_clock::now(); });
  event->stream = or_default(stream), event->after = event->stream->submitted;
}

size_t append(Graph* graph, const size_t* after, size_t count, std::function<void(Stream*)> node) {
  require(graph->empty() ? !count : count == 1 && *after == graph->size(), NOT_SUPPORTED,
          "a node that does not wait for the one before");
  graph->push_back(std::move(node));
  return graph->size();
}

const char* name_of(int status) {
  static const std::map<int, const char*> names = {
      {SUCCESS, "CUDA_SUCCESS"},
      {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
      {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
      {INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE"},
      {INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT"},
      {INVALID_PTX, "CUDA_ERROR_INVALID_PTX"},
      {NOT_FOUND, "CUDA_ERROR_NOT_FOUND"},
      {LAUNCH_FAILED, "CUDA_ERROR_LAUNCH_FAILED"},
      {NOT_SUPPORTED, "CUDA_ERROR_NOT_SUPPORTED"}};
  return names.count(status) ? names.at(status) : "CUDA_ERROR_UNKNOWN";
}

Status unsupported() {
  return call("a driver function", [] { throw Refusal{NOT_SUPPORTED, "not in the stand-in"}; });
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))
#define API(name, parameters, ...) \
  EXPORT Status name parameters { return call(#name, [&] { __VA_ARGS__; }); }

API(cuInit, (u32))
API(cuDriverGetVersion, (int* version), *version = 12080)
API(cuGetErrorName, (int status, const char** name), *name = name_of(status))
API(cuGetErrorString, (int status, const char** text), *text = name_of(status))

API(cuDeviceGetCount, (int* count), *count = DEVICES)
API(cuDeviceGet, (int* device, int number), *device = context_of(number)->device)
API(cuDeviceGetName, (char* name, int size, int), std::snprintf(name, size, "CUDA stand-in"))
API(cuDeviceGetUuid, (u8* uuid, int device), std::memset(uuid, device + 1, 16))
API(cuDeviceGetAttribute, (int* value, int attribute, int device),
    *value = attribute_of(attribute, *context_of(device)))

API(cuDevicePrimaryCtxRetain, (Context** context, int device), *context = context_of(device))
API(cuDevicePrimaryCtxRelease, (int device), context_of(device))
API(cuCtxGetCurrent, (Context** context), *context = context_stack.empty() ? nullptr : current())
API(cuCtxSetCurrent, (Context* context), {
  if (!context_stack.empty()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
})
API(cuCtxPushCurrent, (Context* context), context_stack.push_back(context))
API(cuCtxPopCurrent, (Context** context), {
  Context* top = current();
  if (context) *context = top;
  context_stack.pop_back();
})
API(cuCtxSynchronize, (), wait_for(current()))
EXPORT Status cuCtxPushCurrent_v2(Context* context) { return cuCtxPushCurrent(context); }
EXPORT Status cuCtxPopCurrent_v2(Context** context) { return cuCtxPopCurrent(context); }

API(cuStreamCreate, (Stream** stream, u32), driver.streams.insert(*stream = new Stream{current()}))
API(cuStreamDestroy, (Stream* stream), wait_for(stream), driver.streams.erase(stream))
API(cuStreamSynchronize, (Stream* stream), wait_for(or_default(stream)))
API(cuStreamWaitEvent, (Stream* stream, Event* event, u32),
    submit(stream, [recorded = *event] { wait_for(recorded); }))
API(cuEventCreate, (Event** event, u32), current(), *event = new Event)
API(cuEventDestroy, (Event* event), delete event)
API(cuEventRecord, (Event* event, Stream* stream), record(event, stream))
EXPORT Status cuEventDestroy_v2(Event* event) { return cuEventDestroy(event); }
API(cuEventQuery, (Event* event), wait_for(*event))
API(cuEventSynchronize, (Event* event), wait_for(*event))
API(cuEventElapsedTime, (float* elapsed, Event* start, Event* end),
    *elapsed = std::chrono::duration<float, std::milli>(*end->time - *start->time).count())
EXPORT Status cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  Status status = cuStreamSynchronize(stream);
  return function(data), status;
}

API(cuMemAlloc, (u64* address, size_t bytes), *address = allocate(bytes, current()->device))
API(cuMemAllocManaged, (u64* address, size_t bytes, u32), current(),
    *address = allocate(bytes, EVERY_DEVICE))
API(cuMemHostAlloc, (u64* address, size_t bytes, u32 flags), {
  current(), *address = allocate(bytes, EVERY_DEVICE);
  driver.counts["write-combined bytes"] += flags & WRITE_COMBINED ? bytes : 0;
})
API(cuMemFree, (u64 address), wait_for(current()), release(address))
API(cuMemFreeHost, (u64 address), wait_for(current()), release(address))
API(cuMemHostRegister, (u64 address, size_t bytes, u32), {
  current(), driver.allocations[address] = {bytes, EVERY_DEVICE};
  u64& most = driver.counts["most page-locked bytes"];
  most = std::max(most, driver.locked_bytes += bytes);
})
API(cuMemHostUnregister, (u64 address), {
  wait_for(current()), driver.locked_bytes -= driver.allocations[address].bytes;
  driver.allocations.erase(address);
})
API(cuMemHostGetDevicePointer, (void** device, u64 host, u32), *device = checked(host, 1))
API(cuPointerGetAttribute, (u32* value, int attribute, u64 address), {
  auto holder = holder_of(driver.allocations, address, 1);
  bool is_on_device = holder != driver.allocations.end() && holder->second.device != EVERY_DEVICE;
  *value = attribute == 2 ? 1 + is_on_device : 0;  // Its type of memory.
})
API(cuMemPrefetchAsync, (u64 address, size_t bytes, int, Stream*), checked(address, bytes))

// As with a release threshold of zero, a pool keeps nothing.
API(cuMemPoolCreate, (Pool** pool, const int* properties), *pool = new Pool{properties[3]})
API(cuMemPoolDestroy, (Pool* pool), delete pool)
API(cuMemPoolSetAttribute, (Pool*, int, void*))
API(cuMemPoolGetAttribute, (Pool*, int, u64* value), *value = 0)
API(cuMemPoolTrimTo, (Pool*, size_t))
API(cuMemAllocFromPoolAsync, (u64* address, size_t bytes, Pool* pool, Stream* stream),
    require_current(stream), *address = allocate(bytes, pool->device))
API(cuMemFreeAsync, (u64 address, Stream* stream), submit(stream, [=] { release(address); }))

API(cuMemsetD8Async, (u64 to, u8 value, size_t count, Stream* on), fill(to, value, count, on))
API(cuMemsetD16Async, (u64 to, uint16_t value, size_t count, Stream* on), fill(to, value, count, on))
API(cuMemsetD32Async, (u64 to, u32 value, size_t count, Stream* on), fill(to, value, count, on))
API(cuMemcpyAsync, (u64 to, u64 from, size_t bytes, Stream* stream), copy(to, from, bytes, stream))
API(cuMemcpyHtoDAsync, (u64 to, const void* from, size_t bytes, Stream* stream),
    upload(to, (const u8*)from, bytes, stream))
API(cuMemcpyDtoHAsync_v2, (void* to, u64 from, size_t bytes, Stream* stream),
    require_current(stream), checked(from, bytes),
    submit(stream, [=] { std::memcpy(to, checked(from, bytes), bytes); }))
EXPORT Status cuMemcpyHtoDAsync_v2(u64 to, const void* from, size_t bytes, Stream* stream) {
  return cuMemcpyHtoDAsync(to, from, bytes, stream);
}
EXPORT Status cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t bytes, Stream* stream) {
  return cuMemcpyAsync(to, from, bytes, stream);
}

API(cuModuleLoadDataEx, (LoadedModule** module, const char* text, u32, void*, void*),
    *module = load(text))
API(cuModuleUnload, (LoadedModule* module), {
  for (Context& context : driver.contexts) wait_for(&context);
  for (u64 variable : module->variables) release(variable);
  delete module;
})
API(cuModuleGetFunction, (Function** function, LoadedModule* module, const char* name), {
  require(module->functions.count(name), NOT_FOUND, "no such function");
  *function = &module->functions.at(name);
})
API(cuFuncGetName, (const char** name, Function* function), *name = function->kernel->name.c_str())
API(cuFuncSetAttribute, (Function* function, int attribute, int bytes), {
  require(attribute == 8, NOT_SUPPORTED, "only the size of dynamic shared memory can be set");
  require(bytes + function->kernel->static_shared_bytes <= function->context->most_shared_bytes,
          INVALID_VALUE, "more shared memory than the device has");
  function->most_dynamic_shared_bytes = bytes;
})
API(cuLaunchKernel,
    (Function* function, u32 gx, u32 gy, u32 gz, u32 bx, u32 by, u32 bz, u32 shared_bytes,
     Stream* stream, void** arguments, void**),
    require_current(stream);
    KernelNode node{function, {gx, gy, gz}, {bx, by, bz}, shared_bytes, arguments};
    launch(node, parameters_of(node), stream))

API(cuGraphCreate, (Graph** graph, u32), *graph = new Graph)
API(cuGraphDestroy, (Graph* graph), delete graph)
API(cuGraphExecDestroy, (Graph* graph), delete graph)
API(cuGraphAddKernelNode,
    (size_t* number, Graph* graph, const size_t* after, size_t count, const KernelNode* node), {
      require(node->function->context == current(), INVALID_CONTEXT, "a function of another context");
      *number = append(graph, after, count, [own = *node, copied = parameters_of(*node)](Stream* on) {
        launch(own, copied, on);
      });
    })
API(cuGraphAddEventRecordNode,
    (size_t* number, Graph* graph, const size_t* after, size_t count, Event* event),
    *number = append(graph, after, count, [=](Stream* stream) { record(event, stream); }))
API(cuGraphInstantiateWithFlags, (Graph** ready, Graph* graph, u64), current(),
    *ready = new Graph(*graph))
API(cuGraphLaunch, (Graph* graph, Stream* stream), {
  require_current(stream);
  for (auto& node : *graph) node(stream);
})

EXPORT Status cuGetProcAddress(const char* name, void** address, int, u64) {
  Dl_info self;
  dladdr((void*)&unsupported, &self);
  void* found = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
  *address = found ? found : (void*)&unsupported;
  return SUCCESS;
}

// All that has happened since the last report, as JSON.
EXPORT const char* standin_report() {
  std::lock_guard<std::recursive_mutex> held(driver.lock);
  static std::string text;
  std::ostringstream json;
  json << "{\"used_bytes\": " << driver.used_bytes << ", \"locked_bytes\": " << driver.locked_bytes
       << ", \"counts\": {";
  for (auto& [name, count] : driver.counts)
    json << (name == driver.counts.begin()->first ? "\"" : ", \"") << name << "\": " << count;
  json << "}, \"launches\": [";
  for (auto& report : driver.launches) json << (&report == &driver.launches[0] ? "" : ", ") << report;
  json << "], \"refusals\": [";
  for (auto& why : driver.refusals) json << (&why == &driver.refusals[0] ? "\"" : ", \"") << why << '"';
  driver.counts.clear(), driver.launches.clear(), driver.refusals.clear();
  return (text = json.str() + "]}").c_str();
}

EXPORT void standin_fail(const char* function, int successes) {
  std::lock_guard<std::recursive_mutex> held(driver.lock);
  driver.planted[function] = successes;
}

EXPORT void standin_set_capacity(u64 bytes) {
  std::lock_guard<std::recursive_mutex> held(driver.lock);
  driver.capacity = bytes;
}
