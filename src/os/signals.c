#include "os/signals.h"

#include "base/error.h"
#include "policy/decision.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sysexits.h>
#include <unistd.h>

enum { LAST_SIGNAL = 64 };

#define BIT(number) (UINT64_C(1) << (unsigned)((number)-1))

static struct sigaction earlier[LAST_SIGNAL + 1];
static struct sigaction earlier_child;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int users[LAST_SIGNAL + 1];
static int open_runs;
static atomic_int unsaved_runs;
static uint64_t ever_handled = BIT(SIGTERM) | BIT(SIGUSR1) | BIT(SIGUSR2);
static atomic_int received;
static atomic_uint arrivals;
static atomic_int shield_owner;
static atomic_bool unanswered[LAST_SIGNAL + 1];
static atomic_bool child_muted;

static bool is_function(const struct sigaction *action) {
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static void note_signal(int number) {
    struct sigaction current;
    received = number;
    arrivals++;
    unanswered[number] = true;
    /* A signal to the whole group also ends data workers, and torch's SIGCHLD handler would then
     * raise an error in mid-step, before the state is saved. */
    if (sigaction(SIGCHLD, NULL, &current) == 0 && is_function(&current) &&
        !atomic_exchange(&child_muted, true)) {
        sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &earlier_child);
    }
}

/* A handler that the program installed since is left in place. */
static void put_back_unused(void) {
    for (int number = 1; number <= LAST_SIGNAL; number++) {
        struct sigaction current;
        if (ever_handled & BIT(number) && !users[number] &&
            sigaction(number, NULL, &current) == 0 && current.sa_handler == note_signal) {
            sigaction(number, &earlier[number], NULL);
        }
    }
    if (!open_runs && atomic_exchange(&child_muted, false)) {
        sigaction(SIGCHLD, &earlier_child, NULL);
    }
}

static void lock(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

static void reset_in_child(void) {
    memset(users, 0, sizeof users);
    open_runs = 0;
    unsaved_runs = 0;
    received = 0;
    put_back_unused();
    unlock();
}

static void watch_forks(void) {
    pthread_atfork(lock, unlock, reset_in_child);
}

wp_status wp_signals_choose(const wp_run_options *options, wp_signals *out, wp_error *error) {
    /* These cannot be caught, come again when their handler returns, or are no request to stop. */
    const uint64_t unfit = BIT(SIGKILL) | BIT(SIGSTOP) | BIT(SIGSEGV) | BIT(SIGBUS) | BIT(SIGILL) |
                           BIT(SIGFPE) | BIT(SIGABRT) | BIT(SIGCHLD);
    size_t count = options->signals ? options->signal_count : 0;
    uint64_t numbers = count ? 0 : BIT(SIGTERM) | BIT(SIGUSR1);
    for (size_t i = 0; i < count; i++) {
        int number = options->signals[i];
        if (number < 1 || number > LAST_SIGNAL || unfit & BIT(number) ||
            sigaction(number, NULL, NULL) != 0) {
            return WP_FAIL(error, WP_INVALID,
                           "A run cannot save on signal %d. Choose among such as SIGTERM, SIGUSR1, "
                           "SIGUSR2 and SIGHUP.",
                           number);
        }
        numbers |= BIT(number);
    }
    *out = (wp_signals){.numbers = options->handle_signals ? numbers : 0};
    return WP_OK;
}

void wp_signals_acquire(wp_signals *signals) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct sigaction ours = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    if (!signals->numbers) {
        return;
    }
    pthread_once(&once, watch_forks);
    lock();
    if (open_runs++ == 0) {
        received = 0;
    }
    unsaved_runs++;
    signals->acquired = true;
    ever_handled |= signals->numbers;
    for (int number = 1; number <= LAST_SIGNAL; number++) {
        if (signals->numbers & BIT(number) && users[number]++ == 0) {
            unanswered[number] = false;
            sigaction(number, &ours, &earlier[number]);
        }
    }
    unlock();
}

void wp_signals_release(wp_signals *signals) {
    if (!signals->acquired) {
        return;
    }
    lock();
    open_runs--;
    unsaved_runs -= !signals->answered;
    for (int number = 1; number <= LAST_SIGNAL; number++) {
        users[number] -= (signals->numbers & BIT(number)) != 0;
    }
    put_back_unused();
    unlock();
}

void wp_signals_answer(wp_signals *signals, int number) {
    received = number;
    unsaved_runs -= signals->acquired && !signals->answered;
    signals->answered = true;
}

void wp_signals_pass_on(void) {
    for (int number = 1; unsaved_runs == 0 && number <= LAST_SIGNAL; number++) {
        struct sigaction current;
        if (atomic_exchange(&unanswered[number], false) && is_function(&earlier[number])) {
            sigaction(number, &earlier[number], &current);
            (void)raise(number);
            sigaction(number, &current, NULL);
        }
    }
}

unsigned wp_signals_count(void) {
    return arrivals;
}

int wp_signals_stop_cause(void) {
    return received;
}

int wp_signal_received(void) {
    int cause = received;
    return cause == WP_STOP_AT_LIMIT ? SIGXCPU : cause == WP_STOP_ON_REQUEST ? SIGTERM : cause;
}

int wp_exit_status(void) {
    return received == WP_STOP_AT_LIMIT ? EX_TEMPFAIL : 128 + wp_signal_received();
}

static void obey_owner_only(int number, siginfo_t *info, void *context) {
    (void)context;
    if (number == SIGTERM && info->si_pid == shield_owner) {
        _exit(0);
    }
}

void wp_signal_shield_for(int owner) {
    const struct sigaction shield = {.sa_sigaction = obey_owner_only,
                                     .sa_flags = SA_SIGINFO | SA_RESTART};
    shield_owner = owner;
    for (int number = 1; number <= LAST_SIGNAL; number++) {
        if (ever_handled & BIT(number)) {
            sigaction(number, &shield, NULL);
        }
    }
}

void wp_signal_shield(void) {
    wp_signal_shield_for(getppid());
}
