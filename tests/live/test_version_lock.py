"""The version lock by itself. A patience of 0 or of an hour takes the clock out of each test."""

import asyncio
import functools

import pytest

from gnnserve.live.version_lock import MAX_OLD_VERSIONS, VersionLock

AN_HOUR = 3600


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def lookup():
    return True


def computed():
    return False


async def everything_has_run():
    for _ in range(20):
        await asyncio.sleep(0)


async def write(lock, **options):
    """Return whether reads were left behind."""
    async with lock.draining(**options):
        with lock.writing() as left_behind:
            return left_behind


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await everything_has_run()
    return task


@on_a_loop
async def test_an_open_lock_lets_reads_in_without_asking_what_they_are():
    lock = VersionLock(AN_HOUR)
    readers = [lock.try_enter(lambda: pytest.fail("it asked")) for _ in range(3)]
    assert lock.has_readers
    for each in readers:
        lock.leave(each)
    assert not lock.has_readers


@on_a_loop
async def test_a_write_waits_for_the_reads_inside_and_only_look_ups_pass_it():
    lock = VersionLock(AN_HOUR)
    inside = lock.try_enter(computed)
    writing = await started(write(lock))
    held_back = await started(lock.enter())
    lock.leave(lock.try_enter(lookup))
    await everything_has_run()
    assert not writing.done() and not held_back.done()

    lock.leave(inside)
    assert await writing is False
    await held_back


@on_a_loop
async def test_no_read_enters_while_a_write_is_made():
    lock = VersionLock(AN_HOUR)
    async with lock.draining():
        with lock.writing():
            waiting = await started(lock.enter())
            assert not waiting.done()
    await waiting


@on_a_loop
async def test_a_long_read_is_left_behind_once_and_holds_up_no_later_write():
    lock = VersionLock(0)
    long_read = lock.try_enter(computed)
    assert [await write(lock) for _ in range(3)] == [True, False, False]
    assert lock.has_readers
    lock.leave(long_read)
    assert not lock.has_readers


@on_a_loop
async def test_with_too_many_old_versions_a_write_waits_while_reads_go_on():
    lock, old = VersionLock(0), []
    for _ in range(MAX_OLD_VERSIONS):
        old.append(lock.try_enter(computed))
        await write(lock)
    assert await write(lock) is False  # This one has nobody to leave behind.

    lock.try_enter(computed)
    writing = await started(write(lock))
    assert not writing.done()
    assert lock.try_enter(computed)
    lock.leave(old[3])
    assert await writing is True


@on_a_loop
async def test_draining_to_the_last_waits_for_old_versions_too():
    lock = VersionLock(0)
    long_read = lock.try_enter(computed)
    await write(lock)
    writing = await started(write(lock, to_the_last=True))
    assert not writing.done() and not lock.try_enter(computed)
    lock.leave(long_read)
    assert await writing is False


@on_a_loop
async def test_a_writer_who_is_cancelled_or_fails_opens_the_lock():
    lock = VersionLock(AN_HOUR)
    inside = lock.try_enter(computed)
    writing = await started(write(lock))
    held_back = await started(lock.enter())
    writing.cancel()
    lock.leave(await held_back)
    lock.leave(inside)

    with pytest.raises(ZeroDivisionError):
        async with lock.draining():
            with lock.writing():
                raise ZeroDivisionError
    assert lock.try_enter(computed)


@on_a_loop
async def test_a_read_that_is_cancelled_while_it_waits_is_not_counted():
    lock = VersionLock(AN_HOUR)
    async with lock.draining():
        (await started(lock.enter())).cancel()
    await everything_has_run()
    assert not lock.has_readers


@on_a_loop
async def test_a_slow_commit_lets_the_reads_in_that_it_held_back():
    lock = VersionLock(AN_HOUR)
    async with lock.commit_window():
        assert not lock.try_enter(computed)
        await lock.enter()


@on_a_loop
async def test_reads_get_in_between_two_groups_of_changes():
    lock = VersionLock(0)
    async with lock.draining():
        held_back = await started(lock.enter())
    async with lock.commit_window():
        assert held_back.done()
