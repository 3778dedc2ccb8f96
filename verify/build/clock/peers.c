/* Peers: the outbound connections of this process.
 *
 * Invariants:
 * - After the process writes to a peer, no time is skipped until the gate has seen that no response is pending.
 *   A skip would time out a request that was about to be answered.
 * - `peers` changes only with the lock held. A socket cookie tells a peer from a later socket with the same fd. */

enum { MAX_PEER_COUNT = 64 };

typedef struct {
    int fd;
    uint64_t cookie;
    int64_t sent_segment_count; /* -1 until it is first read, so that connecting counts as a write */
    int64_t written_at;         /* the real time at which that count was last seen to change */
} Peer;

static Peer peers[MAX_PEER_COUNT];
static int peer_count;

static uint64_t get_socket_cookie(int fd) {
    uint64_t cookie = 0;
    RAW_SYSCALL(SYS_getsockopt, fd, SOL_SOCKET, SO_COOKIE, (long)&cookie, (long)&(socklen_t){sizeof cookie});
    return cookie;
}

/* Drop the closed peers, and set `peer_written_at` and `waits_on_peer` in `waiter`. Requires the lock.
 * `has_unlisted_fds` means that the wait also covers descriptors that are not in `fds`, as with epoll. */
static void update_peers(Waiter *waiter, const struct pollfd *fds, nfds_t fd_count, int has_unlisted_fds) {
    for (Peer *peer = peers; peer < peers + peer_count; peer++) {
        if (get_socket_cookie(peer->fd) != peer->cookie) {
            *peer = peers[--peer_count];
            peer--; /* examine the entry that was moved into this slot */
            continue;
        }
        struct tcp_info info = {0};
        RAW_SYSCALL(SYS_getsockopt, peer->fd, IPPROTO_TCP, TCP_INFO, (long)&info, (long)&(socklen_t){sizeof info});
        if (info.tcpi_data_segs_out != peer->sent_segment_count) peer->written_at = gate_real_time(CLOCK_MONOTONIC);
        peer->sent_segment_count = info.tcpi_data_segs_out;
        if (peer->written_at > waiter->peer_written_at) waiter->peer_written_at = peer->written_at;
        waiter->waits_on_peer |= has_unlisted_fds;
        for (nfds_t i = 0; i < fd_count; i++) waiter->waits_on_peer |= fds[i].fd == peer->fd;
    }
}

HOOK(int, connect, int fd, const struct sockaddr *address, socklen_t address_size) {
    int result = NEXT(connect)(fd, address, address_size);
    int saved_errno = errno;
    if (result && saved_errno != EINPROGRESS) return result;
    sigset_t saved_mask = lock_clock();
    update_peers(&(Waiter){0}, NULL, 0, 0);
    int index = peer_count < MAX_PEER_COUNT ? peer_count++ : fd % MAX_PEER_COUNT;
    peers[index] = (Peer){fd, get_socket_cookie(fd), -1};
    unlock_clock(&saved_mask);
    errno = saved_errno;
    return result;
}
