// A terminal's input, read even while an answer is being written. A paste is told from typing by its timing,
// since not every terminal brackets it.
#pragma once

#include <termios.h>

#include <deque>
#include <string>
#include <thread>

#include "base/file.h"

namespace spillway {

struct Keyboard {
    int fd = -1;
    termios usual = {};
    // What has been read and not yet taken, in pieces that each came without a pause.
    std::deque<std::string> bursts;
    size_t taken = 0;  // bytes of the first burst
    double last_seconds = 0;

    File stop;  // an eventfd, for the thread that listens in the background
    std::thread listener;

    ~Keyboard();  // gives the terminal its usual mode again
};

Status keyboard_open(int fd, Keyboard* keyboard);

// Until keyboard_take_over, the input is kept and not echoed. Ctrl-C and Ctrl-Z stay signals.
void keyboard_listen(Keyboard& keyboard);
void keyboard_take_over(Keyboard& keyboard);

// As read(2) does for one byte.
ssize_t keyboard_read(Keyboard& keyboard, char* byte);
// The input that followed the last byte without a pause.
std::string keyboard_rest_of_burst(Keyboard& keyboard);
// Makes `bytes` the next input, as a burst of their own.
void keyboard_put_back(Keyboard& keyboard, std::string bytes);

}  // namespace spillway
