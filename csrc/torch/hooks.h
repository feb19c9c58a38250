#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

namespace multiworld {

class World;

// A store that runs apart from every member, such as etcd. Both fields are empty for other stores.
struct Service {
  std::string address{};
  std::vector<std::string> hosts{};
};

// Every call from the torch layer up into Python. The extension module fills the table once, when
// it is imported (python/hooks.cc). Callers need not hold the GIL: a hook takes it if necessary.
struct Hooks {
  using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;

  // Called on each thread that starts an operation or waits for one.
  void (*onCall)();

  // Called periodically during a wait, and once more if the operation failed. Throws on Ctrl-C.
  void (*interrupt)();

  // Runs `wait` with the GIL released. Some of torch's bindings call a backend with the GIL held.
  void (*withoutGil)(const std::function<void()>& wait);

  // Wraps a future's error so that it keeps its Python type on the way through autograd.
  std::exception_ptr (*wrapFutureError)(std::exception_ptr);

  // Called when a call inside a batch has thrown. Torch's Python layer never closes such a batch,
  // and would add every later all_reduce to it.
  void (*forgetBatch)(World&);

  // Runs `change`, which may start a new epoch, and then updates the ranks of the world's group.
  void (*changeMembers)(World&, const std::function<void()>& change);

  // Runs `shrink`, and moves the world to the backend that it returns. Torch makes a new group.
  void (*handOver)(World&, const std::function<BackendPtr()>& shrink);

  // Create the worlds of ProcessGroup::splitGroup and mergeRemoteGroup. Python does that because
  // it holds the parent's settings and the registry of names. This member must be one of `ranks`.
  BackendPtr (*split)(World& parent, const StorePtr&, const std::vector<int>& ranks,
                      const c10::intrusive_ptr<c10d::Backend::Options>&);
  BackendPtr (*merge)(World& parent, const StorePtr&, int rank, int size,
                      const c10d::Backend::Options&);

  // Called before a fake world makes up data that only a peer could know. It throws if torch would
  // unpickle that data.
  void (*beforeFakeData)();

  // Runs `call`, which uses `store`, on a background thread. If the store is written in Python, it
  // throws store::Unavailable for a ConnectionError, and once the interpreter is exiting.
  void (*callStore)(const c10d::Store& store, const std::function<void()>& call);

  // The service that `store` is a client of.
  Service (*serviceOf)(const c10d::Store& store);

  // Store::peek() for the client of a service. Call it inside callStore.
  std::string (*peekService)(const c10d::Store& store, const std::string& key);
};

inline Hooks hooks{};

}  // namespace multiworld
