/* The progress line on stderr, and cancelling the work that it follows. */
#include "common/frame.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { BAR_COLUMNS = 20, REDRAW_MS = 100 };
/* Less than this is over before anyone could read the line. */
#define QUIET_BELOW_BYTES (UINT64_C(16) << 20U)

static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
static struct sigaction earlier[CLI_COUNT_OF(signals)];
static volatile sig_atomic_t interruption;
static char *label; /* NULL between pieces of work */
static bool drawn;
static int64_t drawn_ms;

static void interrupt(int number) {
    interruption = number;
}

int cli_interruption(void) {
    return interruption;
}

void cli_progress_erase(void) {
    if (drawn) {
        fputs("\r\033[K", stderr);
        drawn = false;
    }
}

static size_t terminal_columns(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

void cli_progress_say(const char *text) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t now_ms = (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
    if (label == NULL || !cli_is_terminal(stderr) || (drawn && now_ms - drawn_ms < REDRAW_MS)) {
        return;
    }
    /* A line that wraps cannot be erased. The label's end says the most, so its start goes. */
    size_t columns = terminal_columns();
    const char *shown = label;
    while (*shown != '\0' && (cli_width(shown) + cli_width(text) + 2 >= columns ||
                              ((unsigned char)*shown & 0xc0U) == 0x80)) {
        shown++;
    }
    fflush(stdout);
    fprintf(stderr, "\r%s  %.*s\033[K", shown, columns > 3 ? (int)columns - 3 : 0, text);
    drawn = true;
    drawn_ms = now_ms;
}

bool cli_progress(uint64_t done_bytes, uint64_t total_bytes) {
    if (total_bytes >= QUIET_BELOW_BYTES && cli_is_terminal(stderr)) {
        double share = done_bytes < total_bytes ? (double)done_bytes / (double)total_bytes : 1;
        char bar[BAR_COLUMNS + 1] = {0};
        memset(bar, '-', BAR_COLUMNS);
        memset(bar, '#', (size_t)(share * BAR_COLUMNS));
        char total[32];
        char text[96];
        snprintf(text, sizeof text, "[%s] %3d%% of %s", bar, (int)(share * 100),
                 wp_size_format(total_bytes, total));
        cli_progress_say(text);
    }
    return interruption == 0;
}

static bool on_progress(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    (void)context;
    return cli_progress(done_bytes, total_bytes);
}

const wp_io *cli_progress_begin(const char *format, ...) {
    static const wp_io io = {.struct_size = sizeof io, .progress = on_progress};
    cli_progress_end();
    va_list arguments;
    va_start(arguments, format);
    char *text = cli_format_list(format, arguments);
    va_end(arguments);
    label = cli_escape(text, strlen(text), true);
    free(text);

    /* The handler is for one use, so a second Ctrl-C ends work that does not answer the first. */
    struct sigaction action = {.sa_handler = interrupt, .sa_flags = (int)SA_RESETHAND | SA_RESTART};
    for (size_t i = 0; i < CLI_COUNT_OF(signals); i++) {
        sigaction(signals[i], NULL, &earlier[i]);
        if (earlier[i].sa_handler != SIG_IGN) {
            sigaction(signals[i], &action, NULL);
        }
    }
    return &io;
}

void cli_progress_end(void) {
    if (label == NULL) {
        return;
    }
    cli_progress_erase();
    free(label);
    label = NULL;
    for (size_t i = 0; i < CLI_COUNT_OF(signals); i++) {
        sigaction(signals[i], &earlier[i], NULL);
    }
}
