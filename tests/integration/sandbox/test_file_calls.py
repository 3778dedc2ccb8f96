import errno
import signal

from verify.sandbox.file_calls import FailCall, KillBeforeCall, ShortWrite


def test_file_call_handler_receives_every_call_on_the_home_and_no_other(sandbox_runner):
    calls = []
    home_path = sandbox_runner.workspace.home_path
    script = """
        file = os.open("a", os.O_CREAT | os.O_RDWR | os.O_TRUNC)
        os.write(file, b"12")
        os.writev(file, [b"34", b"5"])
        os.pread(file, 1, 0)
        os.fdatasync(file)
        os.ftruncate(file, 1)
        os.close(file)
        directory = os.open(os.getcwd(), os.O_RDONLY)
        os.rename("a", "./b", src_dir_fd=directory)
        os.fsync(directory)
        os.unlink("b")
        os.write(os.open("/tmp/unwatched", os.O_CREAT | os.O_WRONLY), b"x")
        os.write(os.pipe()[1], b"x")
        print()
    """
    sandbox_runner.run_script(script, on_file_call=calls.append)
    summaries = [
        (call.name, call.path.removeprefix(home_path), call.new_path.removeprefix(home_path), call.byte_count)
        for call in calls
    ]
    assert summaries == [
        ("open", "/a", "", 0),
        ("write", "/a", "", 2),
        ("write", "/a", "", 3),
        ("read", "/a", "", 0),
        ("fsync", "/a", "", 0),
        ("truncate", "/a", "", 0),
        ("close", "/a", "", 0),
        ("open", "", "", 0),
        ("rename", "/a", "/b", 0),
        ("fsync", "", "", 0),
        ("unlink", "/b", "", 0),
    ]
    open_modes = [(call.is_write_mode, call.is_truncating) for call in calls if call.name == "open"]
    assert open_modes == [(True, True), (False, False)]


def test_file_call_handler_injects_errors_short_writes_and_kills(sandbox_runner):
    def select_fault(call):
        if call.name == "write":
            return ShortWrite(3) if call.byte_count == 4 else None
        return {"fsync": FailCall(errno.EIO), "close": FailCall(errno.EIO), "unlink": KillBeforeCall()}.get(call.name)

    script = """
        import fcntl
        file = os.open("a", os.O_CREAT | os.O_WRONLY)
        assert [os.write(file, b"abc-"), os.writev(file, [b"de", b"f-"]), os.write(file, b"g")] == [3, 3, 1]
        assert os.pwrite(file, b"ABC-", 0) == os.write(os.open("a", os.O_WRONLY | os.O_APPEND), b"hij-") == 3
        fcntl.flock(file, fcntl.LOCK_EX)
        assert not call_succeeds(os.fsync, file) and not call_succeeds(os.close, file)
        fcntl.flock(os.open("a", os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink("a")
    """
    sandbox_runner.run_script(script, expected_status=-signal.SIGKILL, on_file_call=select_fault)
    workspace = sandbox_runner.workspace
    assert workspace.get_host_path(f"{workspace.home_path}/a").read_bytes() == b"ABCdefghij"
