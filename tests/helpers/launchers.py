"""What launchers put in a task's environment."""


def srun(rank, count, **more):
    names = {"PROCID": rank, "LOCALID": rank, "NTASKS": count, "STEP_NUM_TASKS": count}
    names |= {"JOB_ID": 7, "STEP_ID": 0} | more
    return {f"SLURM_{name}": str(value) for name, value in names.items() if value is not None}


def array(task, first, last, count, step=1):
    names = {"TASK_ID": task, "TASK_MIN": first, "TASK_MAX": last, "TASK_COUNT": count}
    names |= {"TASK_STEP": step, "JOB_ID": 36}
    return {f"SLURM_ARRAY_{name}": str(value) for name, value in names.items()}


def enroot(rank, count):
    return {"RANK": str(rank), "WORLD_SIZE": str(count), "LOCAL_RANK": str(rank)}


def torchrun(rank, count, on_machine):
    local = {"LOCAL_RANK": str(rank % on_machine), "LOCAL_WORLD_SIZE": str(on_machine)}
    return enroot(rank, count) | local | {"TORCHELASTIC_RUN_ID": "r"}
