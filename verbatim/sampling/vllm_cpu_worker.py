"""vLLM's worker for a CPU, without shared memory. It has a file of its own, since vLLM imports it by its name."""

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def init_device(self) -> None:
        # vLLM names its shared memory after this, which would be "env://" in every run. So two runs would collide, and
        # a killed one would block all later ones. Ranks whose names differ use none, and talk through gloo.
        self.distributed_init_method = f"env://rank-{self.rank}"
        super().init_device()
