#include "checkpoint/packing.h"

#include "base/error.h"
#include "checkpoint/cutting.h"
#include "format/safetensors.h"
#include "format/tensor.h"
#include "os/file.h"
#include "store/layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* A file is the unit of linking, and of staging under a limit. */
#define FILE_BYTES (256 * WP_MIB)
#define HEADER_BYTES (32 * WP_MIB)
/* A state with more large top-level entries than this is packed without regard to them. */
enum { MAX_GROUPS = 16 };

/* Why a tensor is expected to stay the same. Each kind gets files of its own, so that a wrong guess
 * spoils no file of the surer kind. */
typedef enum outlook { CHANGING, LOOKS_STEADY, FROZEN, OUTLOOKS } outlook;

typedef struct member {
    const wp_leaf *leaf;
    uint64_t size_bytes;
    bool is_cut;
    uint64_t first_byte;
    outlook outlook;
    size_t group;
    size_t file; /* WP_ABSENT until it is placed */
    size_t rank; /* its place within the file, among tensors of its width */
} member;

typedef struct packer {
    wp_packing *packing;
    const wp_previous_files *previous_files;
    member *members;
    size_t count;
    size_t capacity;
    size_t *member_of_leaf;
} packer;

wp_status wp_packing_begin(wp_packing *packing, wp_node *tree, const wp_io *io, wp_error *error) {
    WP_TRY(tree ? WP_OK : WP_FAIL(error, WP_INVALID, "There is no tree to save."));
    WP_TRY(wp_leaves_collect(tree, &packing->leaves, error));
    if (packing->leaves.count == 0) {
        return WP_FAIL(error, WP_INVALID,
                       "The state holds no tensors, so a checkpoint of it would hold no weights. "
                       "Add the model to the state.");
    }
    WP_TRY(WP_ALLOCATE(&packing->arena, packing->shares, packing->leaves.count, error));
    WP_TRY(WP_ALLOCATE(&packing->arena, packing->cuts, packing->leaves.count, error));
    for (size_t i = 0; i < packing->leaves.count; i++) {
        const wp_leaf *leaf = &packing->leaves.items[i];
        const wp_tensor *tensor = leaf->node->tensor;
        if (tensor->flags & WP_INDIRECT && !io->transfer) {
            return WP_FAIL(error, WP_INVALID, "%s is WP_INDIRECT, so it needs wp_io.transfer.",
                           leaf->name);
        }
        if (leaf->tied_to == i && !(tensor->flags & WP_SPARE)) {
            packing->shares[i] = tensor->placement == WP_SHARDED ? WP_SHARDED : WP_REPLICATED;
        }
        packing->any_sharded =
            packing->any_sharded || tensor->placement == WP_SHARDED || tensor->flags & WP_SPARE;
    }
    return WP_OK;
}

/* What was saved of a leaf that may be cut, or NULL. Slices are stored as shards, which all ranks
 * see, so it must have this one writer. */
static const wp_past_piece *past_if_cuttable(const wp_packing *packing, size_t index,
                                             const wp_previous_files *previous_files) {
    const wp_leaf *leaf = &packing->leaves.items[index];
    uint64_t size = wp_tensor_bytes(leaf->node->tensor);
    bool cuttable = size >= WP_CUT_FROM_BYTES && packing->shares[index] == WP_REPLICATED &&
                    leaf->node->tensor->dtype != WP_OPAQUE;
    return cuttable ? wp_previous_tensor(previous_files, leaf->name, size) : NULL;
}

wp_status wp_packing_find_cuts(wp_packing *packing, const wp_previous_files *previous_files,
                               const wp_io *io, wp_error *error) {
    for (size_t i = 0; i < packing->leaves.count; i++) {
        const wp_tensor *tensor = packing->leaves.items[i].node->tensor;
        const wp_past_piece *past = past_if_cuttable(packing, i, previous_files);
        if (!past || past->is_cut) {
            continue;
        }
        packing->cuts[i] = past->changes_in_part;
        /* With no two saves to go by, a look now spares writing it whole once more. */
        if (past->trend == WP_TREND_UNKNOWN && !(tensor->flags & (WP_FROZEN | WP_INDIRECT))) {
            WP_TRY(wp_cut_pays_for_live(tensor, past->hashes, io, &packing->cuts[i], error));
        }
    }
    return WP_OK;
}

static outlook outlook_of(const member *item, const wp_previous_files *previous_files,
                          const wp_samples *samples) {
    const wp_tensor *tensor = item->leaf->node->tensor;
    const wp_piece piece = {item->leaf->name, .size_bytes = item->size_bytes,
                            .is_cut = item->is_cut, .first_byte = item->first_byte};
    const wp_past_piece *past = wp_previous_piece(previous_files, &piece);
    wp_trend trend = past ? past->trend : WP_TREND_UNKNOWN;
    if (trend == WP_TREND_CHANGED) {
        return CHANGING;
    }
    if (tensor->flags & WP_FROZEN) {
        return FROZEN;
    }
    return trend == WP_TREND_SAME ||
                   (!item->is_cut && wp_samples_match(samples, item->leaf->name, tensor))
               ? LOOKS_STEADY
               : CHANGING;
}

static member *member_for(const packer *job, const wp_past_piece *past) {
    size_t leaf = wp_table_get(&job->packing->leaves.by_name, past->name, strlen(past->name));
    size_t at = leaf == WP_ABSENT ? WP_ABSENT : job->member_of_leaf[leaf];
    return at != WP_ABSENT && job->members[at].size_bytes == past->size_bytes ? &job->members[at]
                                                                              : NULL;
}

/* A file that is not known to have changed keeps its tensors, or it could not be linked. */
static void keep_past_files(packer *job) {
    for (size_t f = 0; f < job->previous_files->file_count; f++) {
        const wp_past_file *file = &job->previous_files->files[f];
        bool intact = file->size_bytes >= WP_LINK_FROM_BYTES;
        for (size_t i = 0; intact && i < file->piece_count; i++) {
            const member *item = member_for(job, &file->pieces[i]);
            intact = item && item->file == WP_ABSENT && file->pieces[i].trend != WP_TREND_CHANGED;
        }
        for (size_t i = 0; intact && i < file->piece_count; i++) {
            member *item = member_for(job, &file->pieces[i]);
            item->file = job->packing->file_count;
            item->rank = i;
        }
        job->packing->file_count += intact;
    }
}

/* Groups the rest by top-level entry and outlook. Groups too small to link share a file. */
static wp_status group_members(packer *job, wp_error *error) {
    wp_status status = WP_OK;
    wp_table entries = {0};
    size_t large = 0;
    uint64_t *sizes = calloc((job->count + 1) * OUTLOOKS, sizeof *sizes);
    WP_CHECK(sizes ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < job->count; i++) {
        member *item = &job->members[i];
        size_t next = entries.count + 1;
        size_t known = WP_ABSENT;
        if (item->file == WP_ABSENT) {
            const char *name = item->leaf->name;
            WP_CHECK(wp_table_add(&entries, name, strcspn(name, "/"), next, &known, error));
            item->group = wp_min(next, known) * OUTLOOKS + item->outlook;
            large += sizes[item->group] < WP_LINK_FROM_BYTES &&
                     sizes[item->group] + item->size_bytes >= WP_LINK_FROM_BYTES;
            sizes[item->group] += item->size_bytes;
        }
    }
    for (size_t i = 0; i < job->count; i++) {
        member *item = &job->members[i];
        if (item->file == WP_ABSENT &&
            (large > MAX_GROUPS || sizes[item->group] < WP_LINK_FROM_BYTES)) {
            item->group = item->outlook;
            sizes[item->group] += item->size_bytes;
        }
    }
    for (size_t i = 0; i < job->count; i++) {
        member *item = &job->members[i];
        item->group = sizes[item->group] < WP_LINK_FROM_BYTES ? CHANGING : item->group;
    }
done:
    wp_table_free(&entries);
    free(sizes);
    return status;
}

static int by_group(const void *left, const void *right) {
    const member *a = left;
    const member *b = right;
    return a->group != b->group ? WP_ORDER(a->group, b->group) : WP_ORDER(a->rank, b->rank);
}

/* Wider elements go first, so that every tensor is aligned though the format allows no padding. */
static int by_file(const void *left, const void *right) {
    const member *a = left;
    const member *b = right;
    int order = WP_ORDER(a->file, b->file);
    order = order ? order
                  : WP_ORDER(wp_dtype_bytes(b->leaf->node->tensor->dtype),
                             wp_dtype_bytes(a->leaf->node->tensor->dtype));
    return order ? order : WP_ORDER(a->rank, b->rank);
}

static void place_members(packer *job) {
    const member *last = NULL;
    uint64_t data_bytes = 0;
    uint64_t header_bytes = 0;
    qsort(job->members, job->count, sizeof *job->members, by_group);
    for (size_t i = 0; i < job->count; i++) {
        member *item = &job->members[i];
        if (item->file != WP_ABSENT) {
            continue;
        }
        uint64_t listing = 2 * strlen(item->leaf->name) + 20 * item->leaf->node->tensor->ndim + 100;
        if (!last || last->group != item->group || header_bytes + listing > HEADER_BYTES ||
            (data_bytes >= WP_LINK_FROM_BYTES && data_bytes + item->size_bytes > FILE_BYTES)) {
            job->packing->file_count++;
            data_bytes = header_bytes = 0;
        }
        item->file = job->packing->file_count - 1;
        data_bytes += item->size_bytes;
        header_bytes += listing;
        last = item;
    }
    qsort(job->members, job->count, sizeof *job->members, by_file);
}

/* Each slice gets a file, after all the others. */
static wp_status add_slices(packer *job, const wp_leaf *leaf, wp_error *error) {
    wp_box box;
    for (uint64_t at = 0; at < wp_tensor_bytes(leaf->node->tensor);) {
        WP_TRY(WP_RESERVE(job->members, job->capacity, job->count + 1, error));
        member *item = &job->members[job->count++];
        *item = (member){leaf, wp_cut_slice(leaf->node->tensor, at, &box), true, at,
                         .file = job->packing->file_count++};
        item->outlook = outlook_of(item, job->previous_files, NULL);
        at += item->size_bytes;
    }
    return WP_OK;
}

/* Narrows a piece from the whole tensor to its slice. A device's keeps the whole's token. */
static wp_status narrow(wp_piece *piece, wp_arena *arena, wp_error *error) {
    wp_tensor *tensor = &piece->tensor;
    size_t dims_bytes = (size_t)tensor->ndim * sizeof(int64_t);
    wp_box whole;
    wp_box slice;
    wp_box_of(tensor, &whole);
    wp_cut_slice(tensor, piece->first_byte, &slice);
    if (!(tensor->flags & WP_INDIRECT)) {
        tensor->data = (char *)tensor->data +
                       (tensor->strides_bytes ? wp_box_offset(&whole, &slice, tensor->strides_bytes)
                                              : (int64_t)piece->first_byte);
    }
    tensor->placement = WP_SHARDED;
    tensor->full_shape = tensor->shape;
    tensor->shape = wp_arena_copy(arena, slice.shape, dims_bytes);
    tensor->start = wp_arena_copy(arena, slice.start, dims_bytes);
    return tensor->shape && tensor->start ? WP_OK : WP_OUT_OF_MEMORY(error);
}

static wp_status add_piece(wp_packing *packing, wp_packed_file *packed, const member *item,
                           wp_error *error) {
    const wp_tensor *tensor = item->leaf->node->tensor;
    wp_data_file *file = packed->data;
    wp_piece *piece = &file->pieces[file->piece_count++];
    uint8_t order[WP_MAX_DIMS];
    *piece = (wp_piece){item->leaf->name,           *tensor,
                        .offset = file->size_bytes, .size_bytes = item->size_bytes,
                        .is_cut = item->is_cut,     .first_byte = item->first_byte};
    piece->tensor.placement = packing->shares[item->leaf - packing->leaves.items];
    WP_TRY(piece->is_cut ? narrow(piece, &packing->arena, error) : WP_OK);
    packing->any_sharded = packing->any_sharded || piece->is_cut;
    piece->hashes = wp_arena_allocate(
        &packing->arena, wp_chunk_count(piece->size_bytes, WP_CHUNK_BYTES), sizeof(wp_hash));
    if (!piece->hashes ||
        (wp_tensor_order(tensor, order) &&
         !(piece->order = wp_arena_copy(&packing->arena, order, (size_t)tensor->ndim)))) {
        return WP_OUT_OF_MEMORY(error);
    }
    if (!wp_add(file->size_bytes, piece->size_bytes, &file->size_bytes)) {
        return WP_FAIL(error, WP_INVALID, "%s is too large to store.", piece->name);
    }
    packed->steady = packed->steady && item->outlook != CHANGING;
    packed->indirect = packed->indirect || tensor->flags & WP_INDIRECT;
    packed->deferred = packed->deferred && wp_is_deferred(tensor);
    packing->any_deferred = packing->any_deferred || wp_is_deferred(tensor);
    return WP_OK;
}

wp_status wp_data_file_header(const wp_data_file *file, wp_buffer *header, wp_error *error) {
    char metadata[64] = "{\"writer\":\"waypost\"}";
    /* Files are told apart by their headers, and slices have the same name and shape. */
    if (file->piece_count && file->pieces->is_cut) {
        (void)snprintf(metadata, sizeof metadata,
                       "{\"writer\":\"waypost\",\"first_byte\":\"%" PRIu64 "\"}",
                       file->pieces->first_byte);
    }
    wp_safetensors_begin(header, metadata);
    for (size_t i = 0; i < file->piece_count; i++) {
        const wp_piece *piece = &file->pieces[i];
        wp_safetensors_add(header, piece->name, &piece->tensor, piece->offset - file->header_bytes);
    }
    return wp_safetensors_end(header, WP_BLOCK_BYTES, error);
}

static wp_status lay_out_file(const packer *job, wp_packed_file *packed, const member *members,
                              size_t count, wp_error *error) {
    wp_data_file *file = packed->data;
    file->pieces = wp_arena_allocate(&job->packing->arena, count, sizeof *file->pieces);
    WP_TRY(file->pieces && file->name ? WP_OK : WP_OUT_OF_MEMORY(error));
    packed->steady = packed->deferred = true;
    for (size_t i = 0; i < count; i++) {
        WP_TRY(add_piece(job->packing, packed, &members[i], error));
    }
    WP_TRY(wp_data_file_header(file, &packed->header, error));
    file->header_bytes = packed->header.size;
    file->header_hash = wp_hash_bytes(packed->header.data, packed->header.size);
    file->size_bytes += file->header_bytes;
    for (size_t i = 0; i < count; i++) {
        file->pieces[i].offset += file->header_bytes;
    }
    if (file->size_bytes >= WP_LINK_FROM_BYTES) {
        packed->previous = wp_previous_file(job->previous_files, file->header_hash);
    }
    return WP_OK;
}

static wp_status lay_out_files(const packer *job, int rank, int world_size, wp_error *error) {
    wp_packing *packing = job->packing;
    WP_TRY(WP_ALLOCATE(&packing->arena, packing->files, packing->file_count, error));
    WP_TRY(WP_ALLOCATE(&packing->arena, packing->packed_files, packing->file_count, error));
    for (size_t f = 0, first = 0, end = 0; f < packing->file_count; f++, first = end) {
        while (end < job->count && job->members[end].file == f) {
            end++;
        }
        packing->files[f].rank = rank;
        packing->files[f].name =
            wp_arena_text(&packing->arena, wp_name_data_file(rank, world_size, f).text);
        packing->packed_files[f].data = &packing->files[f];
        WP_TRY(
            lay_out_file(job, &packing->packed_files[f], job->members + first, end - first, error));
    }
    return WP_OK;
}

wp_status wp_packing_fill(wp_packing *packing, const wp_previous_files *previous_files,
                          const wp_samples *samples, int rank, int world_size, wp_error *error) {
    wp_status status = WP_OK;
    size_t leaves = packing->leaves.count;
    packer job = {packing, previous_files, calloc(leaves, sizeof(member)),
                  0,       leaves,         calloc(leaves, sizeof(size_t))};
    WP_CHECK(job.members && job.member_of_leaf ? WP_OK : WP_OUT_OF_MEMORY(error));
    for (size_t i = 0; i < leaves; i++) {
        const wp_leaf *leaf = &packing->leaves.items[i];
        const wp_past_piece *past = past_if_cuttable(packing, i, previous_files);
        packing->cuts[i] = packing->cuts[i] || (past && past->is_cut && !packing->joins_slices);
        job.member_of_leaf[i] =
            packing->shares[i] == WP_AUTO || packing->cuts[i] ? WP_ABSENT : job.count;
        if (job.member_of_leaf[i] != WP_ABSENT) {
            member *item = &job.members[job.count++];
            *item =
                (member){leaf, wp_tensor_bytes(leaf->node->tensor), .file = WP_ABSENT, .rank = i};
            item->outlook = outlook_of(item, previous_files, samples);
        }
    }
    keep_past_files(&job);
    WP_CHECK(group_members(&job, error));
    place_members(&job);
    for (size_t i = 0; i < leaves; i++) {
        WP_CHECK(packing->cuts[i] ? add_slices(&job, &packing->leaves.items[i], error) : WP_OK);
    }
    packing->piece_count = job.count;
    status = lay_out_files(&job, rank, world_size, error);
done:
    free(job.members);
    free(job.member_of_leaf);
    return status;
}

void wp_packing_free(wp_packing *packing) {
    for (size_t i = 0; packing->packed_files && i < packing->file_count; i++) {
        wp_buffer_free(&packing->packed_files[i].header);
    }
    wp_leaves_free(&packing->leaves);
    wp_arena_free(&packing->arena);
    *packing = (wp_packing){0};
}
