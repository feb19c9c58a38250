#pragma once

namespace multiworld {

// Makes this thread sleep until the process ends if pthread_exit is called on it while `applies()`
// is true. Only the first call on each thread has an effect.
//
// A finalizing interpreter calls pthread_exit on any thread that asks for the GIL. The unwinding
// runs C++ destructors, ours and torch's, that abort the process. Python 3.14 and later put such
// threads to sleep themselves.
void sleepInsteadOfExiting(bool (*applies)());

}  // namespace multiworld
