"""Output path validation, and atomic writes: their permissions and their partial files."""

import os
import stat
import struct
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from survpfn.common.atomic import ACL_ATTRIBUTE, open_atomically, remove_stale_partial_files, write_atomically
from survpfn.common.errors import InputError
from survpfn.common.overwrite import check_outputs

requires_linux_acls = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux ACLs")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cohort.csv", "store/manifest.json", "other.csv"):
        write_atomically(tmp_path / name, "original")
    os.link("cohort.csv", "hard.csv")
    for link, target in (("soft.csv", "cohort.csv"), ("store_link", "store"), ("store/out.csv", "../other.csv")):
        os.symlink(target, link)
    return tmp_path


@pytest.fixture
def output_path(tmp_path):
    """An existing file, under a umask that would make a new file world-readable."""
    previous_umask = os.umask(0o022)
    (tmp_path / "out.csv").write_text("original")
    yield tmp_path / "out.csv"
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def encode_reader_acl():
    """Return the extended attribute for `user::rw-, user:<own uid>:r--, group::---, mask::r--, other::---`."""
    entries = [(0x01, 6, -1), (0x02, 4, os.getuid()), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]  # tag, mode, ID
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        *((name, "also an input") for name in ("./cohort.csv", "absent/../cohort.csv", "hard.csv", "soft.csv")),
        *((name, "inside store") for name in ("store/manifest.json", "store_link/new/file", "store/out.csv")),
        ("absent/../store/manifest.json", "inside store"),
        (".", "is a directory"),
        ("absent/../first.csv", "two outputs"),
    ],
)
def test_check_outputs_detects_an_input_through_links_and_relative_paths(directory, output, message):
    with pytest.raises(InputError, match=message):
        check_outputs(["first.csv", None, output], ["cohort.csv", None, "store", "s3://bucket/store"])


def test_output_beside_an_input_is_written_to_its_resolved_path(directory):
    check_outputs(["store.csv", "store/../other.csv", "absent/../new.csv"], ["cohort.csv", "store"])
    write_atomically(directory / "absent/../new.csv", "new")
    assert (directory / "new.csv").read_text() == "new"
    assert not (directory / "absent").exists()


def test_failed_write_keeps_the_old_file_and_reports_the_failing_path(directory):
    files_before = set(directory.iterdir())
    with pytest.raises(OSError, match=r"missing\.csv"), open_atomically(directory / "other.csv") as file:
        file.write(b"incomplete")
        (directory / "missing.csv").read_text()
    assert (directory / "other.csv").read_text() == "original"
    assert set(directory.iterdir()) == files_before


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o664], ids=oct)
def test_replacement_keeps_the_mode_and_the_partial_file_has_no_other_permissions(output_path, mode):
    output_path.chmod(mode)
    with open_atomically(output_path) as file:
        file.write(b"new")
        (partial_path,) = output_path.parent.glob(".*.partial")
        assert get_mode(partial_path) & ~mode == 0
    assert output_path.read_text() == "new"
    assert get_mode(output_path) == mode


def test_new_file_gets_its_mode_from_the_umask(output_path):
    write_atomically(new_path := output_path.with_name("new.csv"), "new")
    assert get_mode(new_path) == 0o644


def test_replacing_a_symbolic_link_keeps_the_mode_of_its_target(output_path):
    output_path.chmod(0o600)
    (link := output_path.with_name("link.csv")).symlink_to(output_path)
    write_atomically(link, "new")
    assert get_mode(link) == 0o600


@pytest.mark.parametrize(("is_permitted", "expected_mode"), [(True, 0o640), (False, 0o600)])
def test_group_permissions_are_kept_only_with_the_group(output_path, monkeypatch, is_permitted, expected_mode):
    output_path.chmod(0o640)
    fields = list(output_path.stat())
    fields[stat.ST_GID] += 1  # only root could assign any other group
    monkeypatch.setattr(type(output_path), "stat", lambda path: os.stat_result(fields))
    requested_groups = []

    def change_owner(descriptor, user, group):
        requested_groups.append(group)
        if not is_permitted:
            raise PermissionError

    monkeypatch.setattr(os, "fchown", change_owner)
    write_atomically(output_path, "new")
    monkeypatch.undo()
    assert requested_groups == [fields[stat.ST_GID]]
    assert get_mode(output_path) == expected_mode


@requires_linux_acls
def test_replacement_keeps_the_acl(output_path):
    os.setxattr(output_path, ACL_ATTRIBUTE, encode_reader_acl())
    write_atomically(output_path, "new")
    assert os.getxattr(output_path, ACL_ATTRIBUTE) == encode_reader_acl()


@requires_linux_acls
def test_replacement_does_not_inherit_the_default_acl_of_the_directory(output_path):
    output_path.chmod(0o640)
    os.setxattr(output_path.parent, "system.posix_acl_default", encode_reader_acl())
    write_atomically(output_path, "new")
    assert ACL_ATTRIBUTE not in os.listxattr(output_path)


def test_write_removes_stale_partial_files_and_no_other_file(output_path):
    output_path.with_name(f".{uuid.uuid4().hex}.partial").write_text("stale")
    (unrelated_path := output_path.with_name(".download.partial")).write_text("unrelated")
    write_atomically(output_path, "new")
    assert set(output_path.parent.iterdir()) == {output_path, unrelated_path}


def test_cleanup_keeps_the_partial_file_of_a_running_writer(output_path):
    with open_atomically(output_path) as file:
        file.write(b"slow")
        write_atomically(output_path, "fast")
        remove_stale_partial_files(output_path.parent)
    assert output_path.read_text() == "slow"


def test_concurrent_writers_in_one_directory_all_succeed(tmp_path):
    names = [str(index) for index in range(200)]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda name: write_atomically(tmp_path / name, name), names))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: name for name in names}
