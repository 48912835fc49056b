// Makes a kernel known to the emulator by its name. None of this may be hooked, since it runs outside kernels.
#pragma once

#include <utility>

#include "emulator.h"

#define UNHOOKED __attribute__((no_sanitize("thread", "undefined")))

template <typename... Parameters, size_t... index>
UNHOOKED void call_with(void (*kernel)(Parameters...), const emulator::Argument* arguments,
                        std::index_sequence<index...>) {
    kernel(*reinterpret_cast<const Parameters*>(&arguments[index])...);
}

template <typename... Parameters>
UNHOOKED void call(void (*kernel)(), const emulator::Argument* arguments) {
    call_with(reinterpret_cast<void (*)(Parameters...)>(kernel), arguments, std::index_sequence_for<Parameters...>());
}

template <typename... Parameters>
UNHOOKED void describe(const char* name, void (*kernel)(Parameters...)) {
    static_assert(((sizeof(Parameters) <= sizeof(emulator::Argument)) && ...));
    static constexpr size_t sizes[] = {sizeof(Parameters)...};
    emulator::add_kernel(name, reinterpret_cast<void (*)()>(kernel), call<Parameters...>, sizes, sizeof...(Parameters));
}

#define QUOTED(name) #name
#define REGISTER(kernel) \
    __attribute__((constructor)) UNHOOKED static void WITH_SIZE(add, kernel)() { describe(QUOTED(kernel), kernel); }
