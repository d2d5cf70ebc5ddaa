"""The system calls that a confined process may make. Every other fails, also for root.

Left out on purpose: sockets, io_uring, tracing, signals to others, System V IPC, key rings, namespaces, changes to a
file's owner or mode, and leaving the process group or raising a limit.
"""

import errno
import fcntl
import os
import socket
import termios
from typing import Any

_ALWAYS = """
    read readv pread64 preadv preadv2 write writev lseek close close_range dup dup2 dup3 pipe pipe2 sendfile
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir umask fadvise64 fsync sendto recvfrom shutdown getsockname getpeername getsockopt
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd2
    brk mmap munmap mremap mprotect madvise msync mincore mbind get_mempolicy membarrier
    futex set_robust_list set_tid_address rseq arch_prctl exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack pause
    alarm setitimer getitimer clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times
    getpid getppid gettid getpgrp getuid geteuid getgid getegid getresuid getresgid getgroups getrlimit getrusage
    getrandom getcpu uname sysinfo sched_yield sched_getaffinity sched_getparam sched_getscheduler
    sched_get_priority_min sched_get_priority_max
"""
_PROGRAMS = "fork vfork execve wait4 waitid"
_FCNTL = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL)
_IOCTL = (termios.FIONREAD, termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX, termios.TCGETS)
_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000
_PR_GET_DUMPABLE, _PR_SET_NAME = 3, 15


def allowed(programs: bool) -> Any:
    """Return a filter that is not loaded yet. With `programs`, the process may start others, as confined as itself."""
    import pyseccomp as seccomp

    # The C library falls back to an older call only when it is told that the newer one does not exist.
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
    rules.set_attr(seccomp.Attr.CTL_TSYNC, 1)
    rules.add_rule(seccomp.ERRNO(errno.EPERM), "socket")

    def allow(name: str, *arguments: tuple[int, ...]) -> None:
        rules.add_rule(seccomp.ALLOW, name, *(seccomp.Arg(*each) for each in arguments))

    for name in (_ALWAYS + _PROGRAMS * programs).split():
        allow(name)
    # Before Linux 6.2, Landlock lets a file that is opened for reading be truncated.
    for name, flags in (("open", 1), ("openat", 2)):
        allow(name, (flags, seccomp.MASKED_EQ, os.O_TRUNC, 0))
        allow(name, (flags, seccomp.MASKED_EQ, os.O_WRONLY | os.O_RDWR, os.O_WRONLY))
    for command in _FCNTL:
        allow("fcntl", (1, seccomp.EQ, command))
    for command in _IOCTL:
        allow("ioctl", (1, seccomp.EQ, command))
    thread = 0 if programs else _CLONE_THREAD
    allow("clone", (0, seccomp.MASKED_EQ, _CLONE_NAMESPACES | thread, thread))
    # asyncio needs a pair. One of datagrams could send to any address.
    allow("socketpair", (0, seccomp.EQ, socket.AF_UNIX), (1, seccomp.MASKED_EQ, 0xF, socket.SOCK_STREAM))
    allow("prlimit64", (0, seccomp.EQ, 0), (2, seccomp.EQ, 0))
    for option in (_PR_GET_DUMPABLE, _PR_SET_NAME):
        allow("prctl", (0, seccomp.EQ, option))
    return rules


def load(rules: Any) -> None:
    """Bind every thread of this process, which may still signal itself."""
    import pyseccomp as seccomp

    for name in ("kill", "tgkill"):
        rules.add_rule(seccomp.ALLOW, name, seccomp.Arg(0, seccomp.EQ, os.getpid()))
    rules.load()
