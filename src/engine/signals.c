#include "engine/signals.h"

#include "base/checked.h"
#include "waypost.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static const int numbers[] = {SIGTERM, SIGUSR1};
static struct sigaction earlier[WP_COUNT(numbers)];
static struct sigaction earlier_child;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int users;
static atomic_int received;
static atomic_bool unanswered[WP_COUNT(numbers)];
static atomic_bool child_muted;

static bool is_function(const struct sigaction *action) {
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static void note_signal(int number) {
    struct sigaction current;
    received = number;
    unanswered[number == SIGUSR1] = true;
    /* A signal to the whole group also ends data workers, and torch's SIGCHLD handler would then
     * raise an error in mid-step, before the state is saved. */
    if (sigaction(SIGCHLD, NULL, &current) == 0 && is_function(&current) &&
        !atomic_exchange(&child_muted, true)) {
        sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &earlier_child);
    }
}

/* A handler that the program installed since is left in place. */
static void put_back(void) {
    for (size_t i = 0; i < WP_COUNT(numbers); i++) {
        struct sigaction current;
        if (sigaction(numbers[i], NULL, &current) == 0 && current.sa_handler == note_signal) {
            sigaction(numbers[i], &earlier[i], NULL);
        }
    }
    if (atomic_exchange(&child_muted, false)) {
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
    put_back();
    users = 0;
    received = 0;
    unlock();
}

static void watch_forks(void) {
    pthread_atfork(lock, unlock, reset_in_child);
}

void wp_signals_acquire(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct sigaction ours = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    pthread_once(&once, watch_forks);
    lock();
    if (users++ == 0) {
        received = 0;
        for (size_t i = 0; i < WP_COUNT(numbers); i++) {
            unanswered[i] = false;
            sigaction(numbers[i], &ours, &earlier[i]);
        }
    }
    unlock();
}

void wp_signals_release(void) {
    lock();
    if (--users == 0) {
        put_back();
    }
    unlock();
}

void wp_signals_adopt(int number) {
    received = number;
}

void wp_signals_pass_on(void) {
    for (size_t i = 0; i < WP_COUNT(numbers); i++) {
        struct sigaction current;
        if (atomic_exchange(&unanswered[i], false) && is_function(&earlier[i])) {
            sigaction(numbers[i], &earlier[i], &current);
            (void)raise(numbers[i]);
            sigaction(numbers[i], &current, NULL);
        }
    }
}

int wp_signal_received(void) {
    return received;
}

static void obey_parent_only(int number, siginfo_t *info, void *context) {
    (void)context;
    if (number == SIGTERM && info->si_pid == getppid()) {
        _exit(0);
    }
}

void wp_signal_shield(void) {
    const struct sigaction shield = {.sa_sigaction = obey_parent_only,
                                     .sa_flags = SA_SIGINFO | SA_RESTART};
    for (size_t i = 0; i < WP_COUNT(numbers); i++) {
        sigaction(numbers[i], &shield, NULL);
    }
}
