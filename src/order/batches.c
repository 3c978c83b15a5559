/* Cuts an epoch into global batches and deals each to the ranks. */
#include "base/checked.h"
#include "waypost.h"

static uint64_t rank_count(const wp_order *order) {
    return order->world_size > 0 ? (uint64_t)order->world_size : 1;
}

static uint64_t global_batch(const wp_order *order) {
    uint64_t size = 0;
    return __builtin_mul_overflow(order->batch_size, rank_count(order), &size) ? UINT64_MAX : size;
}

uint64_t wp_order_batches(const wp_order *order, uint64_t position) {
    if (order->batch_size == 0 || position >= order->count || order->rank < 0 ||
        (uint64_t)order->rank >= rank_count(order)) {
        return 0;
    }
    uint64_t left = order->count - position;
    uint64_t size = global_batch(order);
    return left / size + (!order->drop_last && left % size != 0);
}

size_t wp_order_next(const wp_order *order, wp_cursor *cursor, uint64_t *indices,
                     uint64_t *positions) {
    if (wp_order_batches(order, cursor->position) == 0) {
        *cursor = (wp_cursor){.epoch = cursor->epoch + 1};
        return 0;
    }
    uint64_t ranks = rank_count(order);
    uint64_t taken = wp_min(global_batch(order), order->count - cursor->position);
    size_t mine = (taken - 1) / ranks + 1;
    for (size_t i = 0; i < mine; i++) {
        /* A filler keeps its position past the end, so that it has a seed of its own and a caller
         * can leave it out of a metric. */
        uint64_t position = cursor->position + i * ranks + (uint64_t)order->rank;
        indices[i] = order->shuffle
                         ? wp_order_index(order->seed, cursor->epoch, order->count, position)
                         : position % order->count;
        if (positions) {
            positions[i] = position;
        }
    }
    cursor->position += taken;
    return mine;
}
