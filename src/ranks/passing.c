#include "ranks/passing.h"

#include "base/error.h"
#include "os/file.h"
#include "store/layout.h"

#include <stdlib.h>

/* What a rank sends in one round. A round's memory is that of all ranks together. */
static size_t block_bytes(const wp_ranks *ranks) {
    return wp_min(WP_MIB, wp_max(16 * WP_KIB, 32 * WP_MIB / (uint64_t)ranks->group.world_size));
}

void wp_texts_free(wp_texts *texts) {
    for (size_t i = 0; i < texts->count; i++) {
        wp_buffer_free(&texts->items[i]);
    }
    free(texts->items);
    *texts = (wp_texts){0};
}

wp_status wp_ranks_gather_texts(wp_ranks *ranks, wp_call call, int64_t step, wp_status status,
                                const wp_buffer *mine, wp_texts *out, wp_error *error) {
    size_t count = (size_t)ranks->group.world_size;
    size_t room = block_bytes(ranks);
    char *blocks = calloc(count + 1, room); /* this rank's comes last */
    wp_agreement sizes = {.highest = mine->size};
    if (out) {
        out->items = calloc(count, sizeof *out->items);
        out->count = out->items ? count : 0;
    }
    if (status == WP_OK && (!blocks || mine->failed || (out && !out->items))) {
        status = WP_OUT_OF_MEMORY(error);
    }
    WP_CHECK(wp_ranks_agree(ranks, call, step, status, &sizes, error));
    for (size_t at = 0; blocks && at < sizes.highest; at += room) {
        size_t size = wp_min(room, sizes.highest - at);
        if (at < mine->size) {
            memcpy(blocks + count * room, mine->data + at, wp_min(size, mine->size - at));
        }
        WP_CHECK(wp_ranks_gather(ranks, blocks + count * room, blocks, size, error));
        for (size_t rank = 0; out && rank < out->count; rank++) {
            size_t theirs = count > 1 ? wp_ranks_said(ranks, (int)rank)->highest : mine->size;
            if (at < theirs) {
                wp_buffer_add(&out->items[rank], blocks + rank * size, wp_min(size, theirs - at));
            }
        }
    }
    for (size_t rank = 0; out && rank < out->count && status == WP_OK; rank++) {
        status = wp_buffer_check(&out->items[rank], error);
    }
    status = wp_ranks_agree(ranks, call, step, status, NULL, error);
done:
    free(blocks);
    return status;
}

enum { HAS = 1, WANTS = 2 };

/* It comes before the bytes of each block. */
typedef struct label {
    uint64_t parcel;
    uint64_t offset;
    uint64_t size_bytes; /* 0 once the rank has sent all of its share */
} label;

/* This rank sends every `senders`th block of a parcel, from block `turn` on. */
typedef struct duty {
    uint64_t senders;
    uint64_t turn;
    bool sends;
    bool receives;
} duty;

typedef struct passing {
    wp_ranks *ranks;
    const char *directory;
    wp_parcel *parcels;
    size_t count;
    duty *duties;
    size_t room; /* for the bytes of a block */
    size_t next_parcel;
    uint64_t blocks_sent; /* of that parcel */
    wp_error problem;     /* the first; the rounds go on, since the other ranks' do */
} passing;

wp_status wp_parcel_path(wp_path *path, const char *directory, size_t index, wp_error *error) {
    return wp_path_format(path, error, "%s/" WP_PASSING_PREFIX "%zu", directory, index);
}

/* Returns whether the parcel travels. */
static bool assign(passing *job, const wp_texts *claims, size_t index) {
    const wp_ranks *ranks = job->ranks;
    duty *own = &job->duties[index];
    bool wanted = false;
    for (int rank = 0; (size_t)rank < claims->count; rank++) {
        unsigned claim = (unsigned char)wp_buffer_string(&claims->items[rank])[index];
        wanted = wanted || (claim & WANTS);
        own->receives |= (claim & WANTS) && ranks->keepers[rank] == ranks->group.rank;
        own->turn += (claim & HAS) && rank < ranks->group.rank;
        own->senders += claim & HAS;
    }
    /* Small parcels have one block each, and should not all fall to the same rank. */
    own->turn = own->senders ? (own->turn + index) % own->senders : 0;
    own->sends = wanted && job->parcels[index].is_here;
    own->receives = own->receives && own->senders;
    return wanted && own->senders;
}

static wp_status prepare_arrival(const passing *job, size_t index, wp_error *error) {
    wp_path path;
    wp_file file;
    WP_TRY(wp_parcel_path(&path, job->directory, index, error));
    WP_TRY(wp_path_remove(path.text, error));
    WP_TRY(wp_file_create(&file, path.text, error));
    wp_status status = wp_file_reserve(&file, job->parcels[index].size_bytes, error);
    wp_file_close(&file);
    return status;
}

static wp_status read_block(passing *job, char *block, wp_error *error) {
    label next = {0};
    wp_file file;
    memcpy(block, &next, sizeof next);
    for (; job->next_parcel < job->count; job->next_parcel++, job->blocks_sent = 0) {
        const wp_parcel *parcel = &job->parcels[job->next_parcel];
        const duty *own = &job->duties[job->next_parcel];
        uint64_t offset = (job->blocks_sent++ * own->senders + own->turn) * job->room;
        if (own->sends && offset < parcel->size_bytes) {
            next =
                (label){job->next_parcel, offset, wp_min(job->room, parcel->size_bytes - offset)};
            WP_TRY(wp_file_open(&file, parcel->path, error));
            wp_status status =
                wp_file_read(&file, offset, block + sizeof next, next.size_bytes, error);
            wp_file_close(&file);
            memcpy(block, &next, sizeof next);
            return status;
        }
    }
    return WP_OK;
}

/* With no bytes, it syncs the file. */
static wp_status write_block(const passing *job, label at, const char *bytes, wp_error *error) {
    wp_path path;
    wp_file file;
    WP_TRY(wp_parcel_path(&path, job->directory, at.parcel, error));
    WP_TRY(wp_file_open_shared(&file, path.text, error));
    wp_status status = bytes ? wp_file_write(&file, at.offset, bytes, at.size_bytes, error)
                             : wp_file_finish(&file, error);
    wp_file_close(&file);
    return status;
}

static wp_status run_rounds(passing *job, char *blocks, wp_error *error) {
    size_t world_size = (size_t)job->ranks->group.world_size;
    size_t size = sizeof(label) + job->room;
    wp_error *problem = &job->problem;
    for (bool any = true; any;) {
        char *mine = memset(blocks + world_size * size, 0, sizeof(label));
        problem->status = problem->status ? problem->status : read_block(job, mine, problem);
        WP_TRY(wp_ranks_gather(job->ranks, mine, blocks, size, error));
        any = false;
        for (const char *block = blocks; block < mine; block += size) {
            label at;
            memcpy(&at, block, sizeof at);
            any = any || at.size_bytes;
            if (at.size_bytes && job->duties[at.parcel].receives && !problem->status) {
                problem->status = write_block(job, at, block + sizeof at, problem);
            }
        }
    }
    for (size_t i = 0; i < job->count && !problem->status; i++) {
        problem->status =
            job->duties[i].receives ? write_block(job, (label){.parcel = i}, NULL, problem) : WP_OK;
    }
    return problem->status ? wp_error_copy(error, problem) : WP_OK;
}

wp_status wp_ranks_pass(wp_ranks *ranks, wp_call call, int64_t step, wp_status status,
                        wp_parcel *parcels, size_t count, const char *directory, wp_error *error) {
    passing job = {ranks,
                   directory,
                   parcels,
                   count,
                   calloc(count + 1, sizeof(duty)),
                   .room = block_bytes(ranks)};
    char *blocks = calloc((size_t)ranks->group.world_size + 1, sizeof(label) + job.room);
    wp_buffer mine = {0};
    wp_texts claims = {0};
    wp_path path;
    bool any = false;
    for (size_t i = 0; status == WP_OK && i < count; i++) {
        char claim = (char)(parcels[i].is_here ? HAS : parcels[i].is_wanted ? WANTS : 0);
        wp_buffer_add(&mine, &claim, 1);
    }
    status = status == WP_OK && (!job.duties || !blocks) ? WP_OUT_OF_MEMORY(error) : status;
    WP_CHECK(wp_ranks_gather_texts(ranks, call, step, status, &mine, &claims, error));
    for (size_t i = 0; job.duties && i < count; i++) {
        any = assign(&job, &claims, i) || any;
        if (job.duties[i].receives && !job.problem.status) {
            job.problem.status = prepare_arrival(&job, i, &job.problem);
        }
    }
    status = any && blocks && job.duties ? run_rounds(&job, blocks, error) : WP_OK;
    status = wp_ranks_agree(ranks, call, step, status, NULL, error);
    for (size_t i = 0; job.duties && i < count; i++) {
        parcels[i].has_arrived = status == WP_OK && job.duties[i].receives;
        if (status != WP_OK && job.duties[i].receives &&
            wp_parcel_path(&path, directory, i, NULL) == WP_OK) {
            (void)wp_path_remove(path.text, NULL);
        }
    }
done:
    wp_texts_free(&claims);
    wp_buffer_free(&mine);
    free(blocks);
    free(job.duties);
    return status;
}
