/* The data of a zip's members: stored or deflated, at any offset, with the CRC checked once. */
#include "source/zip/zip.h"

#include "base/bytes.h"
#include "base/checked.h"
#include "base/error.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { LOCAL_BYTES = 30, BUFFER_BYTES = 64 * 1024, PIECE_BYTES = 256 * 1024, MAX_MARKS = 128 };

/* A place in a deflate stream. zlib points back at `stream`, so this must not move. */
typedef struct place {
    z_stream stream;
    uint64_t packed_offset;
    uint64_t offset;
} place;

/* Deflate runs only forwards. Marks, 40 KB each, spare a read that goes back, as views of one
 * storage do, from starting at the beginning of the member. */
struct wp_zip_inflater {
    const wp_zip_member *member; /* NULL when `now` is not valid */
    place now;
    place marks[MAX_MARKS];
    size_t mark_count;
    uint8_t input[BUFFER_BYTES];
    uint8_t skipped[BUFFER_BYTES];
};

typedef struct wp_zip_inflater inflater;

static wp_status damaged(const wp_zip *zip, const wp_zip_member *member, const char *cause,
                         wp_error *error) {
    return WP_FAIL(error, WP_CORRUPT, "%s is damaged: its member %.200s %s.", zip->file.path,
                   member->name, cause);
}

/* The local header has lengths of its own: torch pads its extra field to align the data. Its copy
 * of the name is the only check that names have. */
wp_status wp_zip_locate(wp_zip *zip, size_t index, wp_error *error) {
    wp_zip_member *member = &zip->members[index];
    if (member->data_offset) {
        return WP_OK;
    }
    if (member->encrypted ||
        (member->method != WP_ZIP_STORED && member->method != WP_ZIP_DEFLATED)) {
        return WP_FAIL(error, WP_UNSUPPORTED,
                       "%s: the member %.200s is %s. Unzip the file and zip it again plainly.",
                       zip->file.path, member->name,
                       member->encrypted ? "encrypted"
                                         : "compressed by a method other than deflate");
    }
    size_t size = LOCAL_BYTES + (size_t)member->name_bytes;
    wp_buffer loaded = {0};
    wp_status status = wp_region_load(&zip->file, member->header_offset, size, &loaded, error);
    if (status == WP_OK) {
        const uint8_t *header = (const uint8_t *)loaded.data;
        wp_bytes lengths = {.at = header + LOCAL_BYTES - 4, .left = 4};
        uint64_t name_bytes = wp_bytes_little(&lengths, 2);
        uint64_t offset = member->header_offset + size + wp_bytes_little(&lengths, 2);
        if (memcmp(header, "PK\3\4", 4) == 0 && name_bytes == member->name_bytes &&
            memcmp(header + LOCAL_BYTES, member->name, name_bytes) == 0 &&
            wp_within(offset, member->packed_bytes, zip->directory_offset)) {
            member->data_offset = offset;
        } else {
            status = damaged(zip, member, "is not where the zip directory says", error);
        }
    }
    wp_buffer_free(&loaded);
    return status;
}

static void forget_member(inflater *self) {
    while (self->mark_count) {
        inflateEnd(&self->marks[--self->mark_count].stream);
    }
    inflateEnd(&self->now.stream);
    self->member = NULL;
}

void wp_zip_inflater_free(inflater *self) {
    if (self) {
        forget_member(self);
        free(self);
    }
}

/* The copy has no input buffered. */
static wp_status copy_place(place *to, place *from, wp_error *error) {
    if (inflateCopy(&to->stream, &from->stream) != Z_OK) {
        return WP_OUT_OF_MEMORY(error);
    }
    to->packed_offset = from->packed_offset - from->stream.avail_in;
    to->offset = from->offset;
    to->stream.avail_in = 0;
    return WP_OK;
}

static uint64_t mark_spacing(const wp_zip_member *member) {
    return wp_max(PIECE_BYTES, member->size_bytes / MAX_MARKS + 1);
}

/* Moves to the nearest known place at or before `offset`. */
static wp_status rewind_to(inflater *self, const wp_zip_member *member, uint64_t offset,
                           wp_error *error) {
    if (self->member != member) {
        forget_member(self);
    }
    size_t marks = wp_min(self->mark_count, offset / mark_spacing(member));
    uint64_t known = marks ? self->marks[marks - 1].offset : 0;
    if (self->member && self->now.offset <= offset && self->now.offset >= known) {
        return WP_OK;
    }
    inflateEnd(&self->now.stream);
    self->now = (place){0};
    self->member = member;
    if (marks) {
        return copy_place(&self->now, &self->marks[marks - 1], error);
    }
    return inflateInit2(&self->now.stream, -MAX_WBITS) == Z_OK ? WP_OK : WP_OUT_OF_MEMORY(error);
}

/* Inflates up to `size` bytes. */
static wp_status inflate_some(wp_zip *zip, uint8_t *target, uint64_t size, wp_error *error) {
    inflater *self = zip->inflater;
    const wp_zip_member *member = self->member;
    z_stream *stream = &self->now.stream;
    uint64_t next_mark = (self->mark_count + 1) * mark_spacing(member);
    if (self->now.offset == next_mark) {
        WP_TRY(copy_place(&self->marks[self->mark_count], &self->now, error));
        self->mark_count++;
        next_mark += mark_spacing(member);
    }
    if (stream->avail_in == 0) {
        size_t packed = wp_min(BUFFER_BYTES, member->packed_bytes - self->now.packed_offset);
        WP_TRY(wp_region_read(&zip->file, member->data_offset + self->now.packed_offset,
                              self->input, packed, error));
        self->now.packed_offset += packed;
        stream->next_in = self->input;
        stream->avail_in = (uInt)packed;
    }
    uInt wanted = (uInt)wp_min(wp_min(size, WP_GIB), next_mark - self->now.offset);
    stream->next_out = target;
    stream->avail_out = wanted;
    int result = inflate(stream, Z_NO_FLUSH);
    self->now.offset += wanted - stream->avail_out;
    if (result == Z_MEM_ERROR) {
        return WP_OUT_OF_MEMORY(error);
    }
    if (result == Z_OK || (result == Z_STREAM_END && self->now.offset == member->size_bytes)) {
        return WP_OK;
    }
    return damaged(zip, member, "does not inflate", error);
}

static wp_status read_deflated(wp_zip *zip, const wp_zip_member *member, uint64_t offset,
                               uint8_t *target, size_t size, wp_error *error) {
    if (!zip->inflater) {
        zip->inflater = calloc(1, sizeof *zip->inflater);
    }
    inflater *self = zip->inflater;
    if (!self) {
        return WP_OUT_OF_MEMORY(error);
    }
    wp_status status = rewind_to(self, member, offset, error);
    while (status == WP_OK && self->now.offset < offset + size) {
        uint64_t at = self->now.offset;
        status = at < offset
                     ? inflate_some(zip, self->skipped, wp_min(BUFFER_BYTES, offset - at), error)
                     : inflate_some(zip, target + (at - offset), offset + size - at, error);
    }
    if (status != WP_OK) {
        forget_member(self);
    }
    return status;
}

static wp_status read_unchecked(const wp_region *region, uint64_t offset, void *target, size_t size,
                                wp_error *error) {
    wp_zip *zip = region->input;
    const wp_zip_member *entry = &zip->members[region->member];
    WP_TRY(wp_zip_locate(zip, region->member, error));
    return entry->method == WP_ZIP_STORED
               ? wp_region_read(&zip->file, entry->data_offset + offset, target, size, error)
               : read_deflated(zip, entry, offset, target, size, error);
}

/* One pass over the whole member, in pieces that stay in the cache, which fills `target` on its
 * way. */
static wp_status read_and_check(const wp_region *region, uint64_t offset, void *target, size_t size,
                                wp_error *error) {
    wp_zip *zip = region->input;
    wp_zip_member *entry = &zip->members[region->member];
    uint8_t *scratch = malloc(wp_min(PIECE_BYTES, entry->size_bytes - size) + 1);
    if (!scratch) {
        return WP_OUT_OF_MEMORY(error);
    }
    wp_status status = WP_OK;
    uLong crc = 0;
    for (uint64_t at = 0; at < entry->size_bytes;) {
        bool wanted = at >= offset && at < offset + size;
        uint64_t end = wanted ? offset + size : at < offset ? offset : entry->size_bytes;
        size_t piece = wp_min(PIECE_BYTES, end - at);
        uint8_t *into = wanted ? (uint8_t *)target + (at - offset) : scratch;
        WP_CHECK(read_unchecked(region, at, into, piece, error));
        crc = crc32_z(crc, into, piece);
        at += piece;
    }
    entry->checked = !entry->crc || crc == entry->crc;
    status = entry->checked ? WP_OK : damaged(zip, entry, "fails its CRC checksum", error);
done:
    free(scratch);
    return status;
}

static wp_status read_checked(const wp_region *region, uint64_t offset, void *target, size_t size,
                              wp_error *error) {
    const wp_zip_member *entry = &((wp_zip *)region->input)->members[region->member];
    /* torch.serialization.set_crc32_options(False) makes every CRC 0. */
    return (entry->checked || entry->crc == 0 ? read_unchecked : read_and_check)(
        region, offset, target, size, error);
}

wp_region wp_zip_region(wp_zip *zip, size_t member) {
    return (wp_region){
        zip->file.path, read_checked, zip, member, 0, zip->members[member].size_bytes};
}

wp_region wp_zip_unchecked_region(wp_zip *zip, size_t member) {
    wp_region region = wp_zip_region(zip, member);
    region.read = read_unchecked;
    return region;
}

wp_status wp_zip_verify(wp_zip *zip, wp_error *error) {
    for (size_t i = 0; i < zip->count; i++) {
        wp_region region = wp_zip_region(zip, i);
        WP_TRY(zip->members[i].checked ? WP_OK : read_and_check(&region, 0, NULL, 0, error));
    }
    return WP_OK;
}
