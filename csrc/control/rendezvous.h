#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <string>

#include "base/thread.h"
#include "control/application.h"
#include "control/clerk.h"
#include "control/gathering.h"

namespace multiworld::control {

// Finds the other founding members of a world, whatever order they start in and whatever earlier
// worlds of the same name have left in the store.
//
// Every member applies to the rank 0 that the record names. For a rank 0 that is how it learns
// whether the record is a leftover, which it then replaces with its own.
//
// Keep it until the epoch has started: large views are still on their way when meet() returns. The
// methods and the destructor take the loop's lock.
class Rendezvous {
 public:
  Rendezvous(Seat& seat, int rank, int size) : seat_(seat), founding_{rank, size} {}
  Rendezvous(Rendezvous&&) = delete;
  ~Rendezvous();

  // Throws JoinError, with a clause that says why.
  View meet(std::shared_ptr<Store> store, Time deadline, const Interrupt& interrupt);

  // The world has formed, so its record stays.
  void commit() { committed_ = true; }

 private:
  void onReport(Clerk::Report report);
  void follow(const std::string& record);
  void onApplicationChange();
  std::string whyNot();

  Seat& seat_;
  bool committed_ = false;

  // Guarded by the loop's lock.
  Founding founding_;
  std::optional<Clerk> clerk_;
  std::optional<Gathering> gathering_;
  std::optional<Application> application_;
  std::string record_;  // The one that application_ is for.
  bool metFounder_ = false;
  std::string obstacle_ = "the store does not answer";
  std::condition_variable changed_;
};

}  // namespace multiworld::control
