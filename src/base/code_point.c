#include "base/code_point.h"

bool wp_code_point_write(wp_buffer *text, uint32_t point) {
    static const uint8_t leads[] = {0, 0xC0, 0xE0, 0xF0};
    size_t rest = (size_t)(point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    uint8_t bytes[4] = {(uint8_t)(leads[rest] | point >> (6 * rest))};
    for (size_t i = 1; i <= rest; i++) {
        bytes[i] = (uint8_t)(0x80U | (point >> (6 * (rest - i)) & 0x3FU));
    }
    wp_buffer_add(text, bytes, rest + 1);
    return point <= 0x10FFFF;
}
