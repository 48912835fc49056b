// What the stand-in for cuBLAS needs of the stand-in for the driver.
#pragma once

#include <cuda.h>

#include <functional>
#include <mutex>
#include <string>

namespace driver {

// Returns its fault, or nothing.
using Work = std::function<std::string()>;

// Ends the process at a call that NVIDIA's documentation forbids, so that no caller can swallow the error.
void require(bool condition, const char* rule);
// Takes the one lock, and requires a current context.
std::unique_lock<std::mutex> enter();
// Work runs when its stream is waited for, and no sooner.
void enqueue(CUstream stream, Work work);
bool is_capturing(CUstream stream);
// Whether STAND_IN_BREAK names this operation, which must then leave out the last part of its work.
bool is_broken(const std::string& operation);

}  // namespace driver
