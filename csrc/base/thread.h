#pragma once

#include <functional>

namespace multiworld {

// Starts a detached thread that takes no signals: they belong to the user's threads. Whatever
// `body` throws is logged. Throws std::system_error if no thread can be had.
void startThread(const char* name, std::function<void()> body);

// Runs `task` and logs what it throws, so that one world's trouble cannot stop a shared thread.
void runLogged(const std::function<void()>& task);

// Lets a long wait yield to Ctrl-C. It is called every kInterruptPeriod, with no lock held, and
// ends the wait by throwing. May be empty.
using Interrupt = std::function<void()>;

}  // namespace multiworld
