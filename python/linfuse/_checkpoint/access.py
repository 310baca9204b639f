"""Giving a new file or folder the owner, group and permissions of the one that it replaces."""

from __future__ import annotations

import errno
import os
from pathlib import Path

_ACCESS_LISTS = {"system.posix_acl_access", "system.posix_acl_default"}


def copy_access(old: Path, new: Path) -> None:
    wanted, status = old.stat(), new.stat()
    # Only root can give a file away.
    owner = wanted.st_uid if os.geteuid() == 0 else status.st_uid
    # Another group is harmless where the group has no rights of its own.
    group_matters = (wanted.st_mode >> 3 ^ wanted.st_mode) & 0o7
    can_set_group = os.geteuid() == 0 or wanted.st_gid in (os.getegid(), *os.getgroups())
    group = wanted.st_gid if can_set_group or group_matters else status.st_gid
    if (owner, group) != (status.st_uid, status.st_gid):
        try:
            os.chown(new, owner, group)
        except PermissionError as error:
            raise PermissionError(
                f"{old} belongs to user {wanted.st_uid} and group {group}, which you can't give "
                "to what replaces it; choose another folder"
            ) from error
    lists = _access_lists(old)
    for name in _access_lists(new) - lists:
        os.removexattr(new, name)
    for name in lists:
        os.setxattr(new, name, os.getxattr(old, name))
    new.chmod(wanted.st_mode)


def _access_lists(path: Path) -> set[str]:
    try:
        return _ACCESS_LISTS.intersection(os.listxattr(path))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return set()
