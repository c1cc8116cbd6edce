// What the processes on one GPU share. Each locks one byte of the file for as long as it has a context, so that
// its memory is free when it dies, as on a real card.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "double.h"

namespace gpu {
namespace {

constexpr int SLOTS = sizeof(Card::holders) / sizeof(Holder);
int own_slot = -1;

std::string path(const char* name) {
    const char* folder = getenv("CUDA_DOUBLE");
    return std::string(folder ? folder : "$CUDA_DOUBLE") + "/" + name;
}

int file() {
    static const int descriptor = open(path("card").c_str(), O_RDWR | O_CLOEXEC);
    return descriptor;
}

flock lock_of(int slot, short type) { return {.l_type = type, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1}; }

bool set_lock(int slot, short type) {
    flock lock = lock_of(slot, type);
    return fcntl(file(), F_OFD_SETLK, &lock) == 0;
}

bool is_held(int slot) {
    if (slot == own_slot) return true;
    if (card().holders[slot].pid == 0) return false;
    flock lock = lock_of(slot, F_WRLCK);
    return fcntl(file(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

}  // namespace

Card& card() {
    static void* const mapped = mmap(nullptr, sizeof(Card), PROT_READ | PROT_WRITE, MAP_SHARED, file(), 0);
    if (mapped == MAP_FAILED) {
        perror(path("card").c_str());
        abort();
    }
    return *static_cast<Card*>(mapped);
}

void report_violation(const std::string& text) { std::ofstream(path("violations"), std::ios::app) << text << '\n'; }

bool hold_card() {
    for (int slot = 0; slot < SLOTS && own_slot < 0; slot++)
        if (set_lock(slot, F_WRLCK)) own_slot = slot;
    if (own_slot < 0) return false;
    holder() = {getpid(), 0, 0};
    int64_t holders = 0;
    for (int slot = 0; slot < SLOTS; slot++) holders += is_held(slot);
    card().most_holders = std::max(card().most_holders, holders);
    return true;
}

void release_card() {
    holder() = {};
    set_lock(own_slot, F_UNLCK);
    own_slot = -1;
}

Holder& holder() { return card().holders[own_slot]; }

int64_t free_bytes() {
    int64_t free = card().total_bytes - card().neighbour_bytes;
    for (int slot = 0; slot < SLOTS; slot++)
        if (is_held(slot)) free -= card().holders[slot].bytes;
    return std::max<int64_t>(free, 0);
}

bool take_bytes(int64_t bytes) {
    if (bytes > free_bytes()) return false;
    holder().bytes += bytes;
    card().peak_bytes = std::max(card().peak_bytes, holder().bytes);
    return true;
}

void return_bytes(int64_t bytes) { holder().bytes -= bytes; }

}  // namespace gpu
