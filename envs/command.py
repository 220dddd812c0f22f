"""An agent that is any program, in any language or venv."""

import base64
import errno
import fcntl
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from typing import IO, Any

from envs.base import AgentEnv, Endpoint, Row
from verbatim.data.files import RowPath
from verbatim.user_error import UserError

_TAIL_BYTES = 64 * 1024  # Only the end of the program's output is read.
_MAX_OUTPUT_BYTES = 256 * 2**20  # A program that prints in an endless loop must not fill the disk.
_ERROR_CHARS = 4000
_POLL_SECONDS = 0.1
# A program that uses torch would otherwise take itself for one of our ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Command(AgentEnv):
    """An agent that runs a program, with the task as JSON on its input. Its last line of output is the reward.

    `command` is a list of words, or a string that is split as a shell would split it. No shell runs.
    """

    def __init__(self, command: str | list[str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._words = shlex.split(command) if isinstance(command, str) else command
        except ValueError as error:
            raise UserError(f'"command" cannot be split into words: {error}. Give it as a list.') from None
        if not isinstance(self._words, list) or not self._words or not all(isinstance(w, str) for w in self._words):
            raise UserError(f'"command" must be a string or a list of strings, not {command!r:.80}.')
        if shutil.which(self._words[0]) is None:
            raise UserError(f'"command" starts with {self._words[0]}, which is not a program that can be run here.')

    def run(self, task: Row, endpoint: Endpoint) -> Any:
        # Files never fill up as pipes do, and no child that is left behind can keep us waiting for their end.
        with tempfile.TemporaryFile() as given, _output_file() as output, _output_file() as errors:
            given.write(json.dumps(_with_usable_images(task), default=str).encode() + b"\n")
            given.seek(0)
            process = _start(self._words, endpoint, given, output, errors)
            self._process = process
            try:
                while process.returncode is None:
                    with suppress(subprocess.TimeoutExpired):  # A timeout can interrupt this thread only in Python.
                        process.wait(_POLL_SECONDS)
                    _check_size(output)
                    _check_size(errors)
            finally:
                self.close()
            if process.returncode:
                last_words = _tail(errors)[-_ERROR_CHARS:]
                raise UserError(f"the command ended with status {process.returncode}.\n{last_words}".strip())
            return _reward_in(_tail(output))

    def close(self) -> None:
        """End the program and all that it started."""
        process = self._process
        if process is None:
            return
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group that has ended.
            os.killpg(process.pid, signal.SIGKILL)
        self._process = None
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)


def _with_usable_images(value: Any) -> Any:
    """A row, or a part of one, with each image as an absolute path if it is a file, and otherwise as a data URL."""
    if isinstance(value, dict) and value.keys() <= {"bytes", "path"} and value.get("bytes"):
        value = value["bytes"]  # This is how `datasets` stores an image.
    if isinstance(value, dict):
        return {key: _with_usable_images(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_usable_images(item) for item in value]
    if isinstance(value, RowPath):
        path = os.path.join(value.folder, value.removeprefix("file://"))
        return path if os.path.isfile(path) else value  # An "image" may also be a URL, or a container's name.
    if not isinstance(value, bytes) and not hasattr(value, "getpixel"):
        return value

    from verbatim.pictures import as_picture, lazily_opened

    if isinstance(value, bytes) and lazily_opened(value) is value:
        return value  # These bytes are no image.
    picture = as_picture(value)
    kind = "png" if picture.file_name.endswith(".png") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(picture.data).decode()}"


def _start(
    words: list[str], endpoint: Endpoint, given: IO[bytes], output: IO[bytes], errors: IO[bytes]
) -> subprocess.Popen[bytes]:
    variables = _variables(endpoint)
    try:
        return subprocess.Popen(words, stdin=given, stdout=output, stderr=errors, env=variables, start_new_session=True)
    except OSError as error:
        problem = f"{words[0]} cannot be started: {error.strerror}."
        if error.errno in (errno.ENOEXEC, errno.ENOENT):  # The file itself was found when the env was made.
            problem += ' If it is a script, its first line must be "#!" and the path of an interpreter.'
        raise UserError(problem) from None


def _variables(endpoint: Endpoint) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
    return {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # That library would otherwise upload each episode to OpenAI.
        **inherited,
        "OPENAI_BASE_URL": endpoint.base_url,
        "OPENAI_API_BASE": endpoint.base_url,  # LangChain and LiteLLM read this name first.
        "OPENAI_API_KEY": endpoint.api_key,
        "OPENAI_MODEL": endpoint.model,
    }


def _output_file() -> IO[bytes]:
    """A temporary file that is only appended to. Otherwise a write after `echo > /dev/stdout` would overwrite that."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def _check_size(file: IO[bytes]) -> None:
    if os.fstat(file.fileno()).st_size > _MAX_OUTPUT_BYTES:
        raise UserError(f"the command printed over {_MAX_OUTPUT_BYTES:,} bytes. Send its logs to a file of its own.")


def _tail(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    return file.read().decode(errors="replace").strip()


def _reward_in(output: str) -> Any:
    line = output.rpartition("\n")[2]
    with suppress(ValueError):
        return float(line)
    with suppress(ValueError, RecursionError):
        parts = json.loads(line)
        if isinstance(parts, dict):
            return parts
    raise UserError(f"the command's last line must be a number or a JSON object of numbers, not {line!r:.80}.")
