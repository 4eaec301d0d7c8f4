"""What `open` cannot do on Windows: set who may read a file, and who may have it open at the same time."""

import _winapi
import ctypes
import msvcrt
import os
import sys
from ctypes import wintypes
from typing import BinaryIO

assert sys.platform == "win32"

_FILE_SHARE_READ = 0x1
_FILE_SHARE_WRITE = 0x2
_FILE_SHARE_DELETE = 0x4
_CREATE_NEW = 1
_FILE_FLAG_DELETE_ON_CLOSE = 0x04000000
_FILE_PERSISTENT_ACLS = 0x8
_ERROR_SHARING_VIOLATION = 32
_INVALID_HANDLE = wintypes.HANDLE(-1).value
_TOKEN_QUERY = 0x8
_TOKEN_USER = 1
_TOKEN_USER_BYTES = 256  # a pointer, flags, and a SID of at most 68 bytes
_SDDL_REVISION = 1

_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = wintypes.HANDLE


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("size", wintypes.DWORD), ("descriptor", wintypes.LPVOID), ("inherit", wintypes.BOOL))


def checked(result: int | None) -> int:
    """The result of a ctypes call that gives zero when it fails."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def create_private(path: str) -> BinaryIO:
    """A new file that only this user can open. Windows deletes it when it is closed, however this process ends."""
    descriptor = wintypes.LPVOID()
    rule = f"D:P(A;;FA;;;{user_sid()})"  # inherit nothing from the folder, and allow this user everything
    checked(
        _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW(
            rule, _SDDL_REVISION, ctypes.byref(descriptor), None
        )
    )
    try:
        security = _SecurityAttributes(ctypes.sizeof(_SecurityAttributes), descriptor, False)
        handle = _open(path, _winapi.GENERIC_WRITE, _FILE_SHARE_READ, _CREATE_NEW, _FILE_FLAG_DELETE_ON_CLOSE, security)
    finally:
        _kernel32.LocalFree(descriptor)
    flags = wintypes.DWORD()
    _kernel32.GetVolumeInformationByHandleW(wintypes.HANDLE(handle), None, 0, None, None, ctypes.byref(flags), None, 0)
    if not flags.value & _FILE_PERSISTENT_ACLS:
        _winapi.CloseHandle(handle)
        raise OSError("its file system cannot keep other users out; choose a path on an NTFS drive")
    return open(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "wb", buffering=0)


def read_start(path: str, size: int) -> bytes:
    """Unlike `open`, it can read a file of `create_private`."""
    handle = _open(path, _winapi.GENERIC_READ, _FILE_SHARE_READ | _FILE_SHARE_WRITE | _FILE_SHARE_DELETE)
    with open(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "rb") as file:
        return file.read(size)


def has_writer(path: str) -> bool:
    try:
        _winapi.CloseHandle(_open(path, _winapi.GENERIC_READ, _FILE_SHARE_READ | _FILE_SHARE_DELETE))
    except OSError as error:
        if error.winerror != _ERROR_SHARING_VIOLATION:
            raise
        return True
    return False


def user_sid() -> str:
    token, text = wintypes.HANDLE(), wintypes.LPWSTR()
    checked(_advapi32.OpenProcessToken(wintypes.HANDLE(_winapi.GetCurrentProcess()), _TOKEN_QUERY, ctypes.byref(token)))
    try:
        user, size = ctypes.create_string_buffer(_TOKEN_USER_BYTES), wintypes.DWORD()
        checked(_advapi32.GetTokenInformation(token, _TOKEN_USER, user, len(user), ctypes.byref(size)))
        checked(_advapi32.ConvertSidToStringSidW(wintypes.LPVOID.from_buffer(user), ctypes.byref(text)))
        return str(text.value)
    finally:
        _kernel32.LocalFree(text)
        _kernel32.CloseHandle(token)


def _open(
    path: str,
    access: int,
    sharing: int,
    creation: int = _winapi.OPEN_EXISTING,
    flags: int = 0,
    security: _SecurityAttributes | None = None,
) -> int:
    attributes = None if security is None else ctypes.byref(security)
    handle: int = _kernel32.CreateFileW(path, wintypes.DWORD(access), sharing, attributes, creation, flags, None)
    if handle == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return handle
