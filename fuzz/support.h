/* What fuzz targets share. A broken promise aborts, which is how libFuzzer learns of it. */
#ifndef WP_FUZZ_SUPPORT_H
#define WP_FUZZ_SUPPORT_H

#include "base/buffer.h"
#include "source/formats.h"
#include "source/source.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define FUZZ_REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_fail(const char *condition, const char *file, int line);

/* A failure must come with its status and a message. `error` starts as {0}. */
void fuzz_check_error(wp_status status, const wp_error *error);

/* This process's scratch folder, which is removed at exit. */
const char *fuzz_folder(void);
/* Writes or replaces a file in it. The path that is returned is valid until the next call. */
const char *fuzz_write(const char *name, const void *data, size_t size);
/* Fills the folder afresh from an input that holds, for each file, its name, a line feed, its bytes
 * and "\n--\n". Manifests and notes are sealed. Returns the last file's path, or NULL. */
const char *fuzz_write_folder(const uint8_t *data, size_t size);

/* Copies a manifest or notes into an empty buffer, with the envelope's hash made right. */
void fuzz_seal(const void *data, size_t size, wp_buffer *out);

/* Opens `path` as wp_source_open does, reads the start and the end of every tensor, verifies the
 * rest and closes it. */
void fuzz_source(const wp_file_format *format, const char *path);

#endif
