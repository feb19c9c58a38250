#pragma once

namespace multiworld {

// From now on, if pthread_exit is called on this thread while `applies()` is true, the thread
// sleeps until the process ends. Only a thread's first call has an effect.
//
// A finalizing interpreter calls pthread_exit on any thread that asks for the GIL. That unwinds
// through C++ destructors, ours and torch's, which abort the process. Python sleeps like this by
// itself from release 3.14.
void sleepInsteadOfExiting(bool (*applies)());

}  // namespace multiworld
