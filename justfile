# Everyday tasks. `./setup` installs `just` itself into .venv/bin.
export PATH := justfile_directory() / ".venv/bin" + ":" + env("PATH")

list:
    @just --list

# Generate, inspect, train, and evaluate beside the shipped model
demo:
    ./demo

# Lint, types and the test suite
test:
    ./test

# Tests that need minutes, Chromium, nginx, SLURM or a SeaweedFS server program
test-slow: peers
    pytest -m "slow and not peers"
    .venv-peers/bin/pytest -m "slow and peers" || [ $? = 5 ]  # 5: no test has both marks

# Install .venv-peers: everything in .venv, plus lifelines and hazardous
peers:
    ./setup --peers

# uv.lock would record the registry's host, so the lock files are requirements files.
compile := "uv pip compile --quiet --universal --python-version " + trim(read(".python-version")) + " --custom-compile-command 'just lock' pyproject.toml --extra all"

# Update the lock files after a change to pyproject.toml; `just lock --upgrade` takes the latest releases
lock *options:
    {{ compile }} -o requirements/main.txt {{ options }}
    {{ compile }} -o requirements/peers.txt {{ options }} --group peers --no-annotate -c requirements/main.txt --overrides requirements/overrides.txt

format:
    ruff check --fix .
    ruff format .

# Train the shipped weights from nothing
weights:
    prior_gen generate runs/weights/store --tasks 100000 --seed 1
    train run runs/weights/store --out runs/weights/run
    cp runs/weights/run/weights.safetensors model/weights.safetensors

# The accuracy figures in docs/benchmarks.md
accuracy: peers
    survpfn eval run --out runs/accuracy/few --suite paper --suite small --seed 42 --seed 1 --seed 2 --model survpfn untrained cox ridge_cox
    survpfn eval run --out runs/accuracy/many --suite large --suite wide --model survpfn cox ridge_cox
    survpfn eval run --out runs/accuracy/outside --suite outside --seed 42 --seed 1 --seed 2 --model survpfn cox ridge_cox
    .venv-peers/bin/survpfn eval run --out runs/accuracy/competing --suite competing --model survpfn kaplan_meier cox survival_boost
    survpfn eval run --out runs/accuracy/varying --suite varying --model survpfn survpfn_held kaplan_meier cox ridge_cox landmark_cox
    survpfn benchmark truth

# The speed figures in docs/benchmarks.md
speed: peers
    .venv-peers/bin/survpfn benchmark speed all

# Train both recipes on this machine's GPU, resume, compare with the CPU, and print speed and memory
gpu-check:
    survpfn benchmark gpu

small_paper_prior := "--prior paper --max-rows 140 --group-tasks 4"
small_paper_run := "--recipe paper --optimiser muon --width 64 --depth 3 --batch 16"

# Train the shipped weights of the paper's recipe from nothing
paper-weights:
    prior_gen generate runs/paper-weights/store {{ small_paper_prior }} --tasks 64000
    train run runs/paper-weights/store --out runs/paper-weights/run {{ small_paper_run }} --steps 4000 --no-ipcw
    cp runs/paper-weights/run/weights.safetensors model/paper/weights.safetensors

# The paper's study; rewrites docs/paper.md. Variants start from nothing (`small`, `full`), or go on from the shipped weights (`cpu`)
study scale="small":
    #!/usr/bin/env bash
    set -euo pipefail
    out=runs/study-{{ scale }}
    store=runs/paper/store
    tasks="{{ small_paper_prior }} --tasks 32000"
    baselines="cox cox_equation3 rsf binsurv"
    # DeepSurv's grid takes longer than all the rest of the `cpu` study.
    [ {{ scale }} = cpu ] || baselines+=" deepsurv"
    case {{ scale }} in
      cpu) size="--recipe paper --optimiser muon --init model/paper/weights.safetensors --steps 300 --batch 8 --learning-rate 0.001" ;;
      small) size="{{ small_paper_run }} --steps 2000" ;;
      full) store=$out/store; tasks="--prior paper --tasks 6144000"; size="--recipe paper" ;;
      *) echo "The scale is cpu, small or full." >&2; exit 1 ;;
    esac
    prior_gen generate $store $tasks
    variant() { train run $store --out "$out/runs/$1" $size "${@:2}"; }
    for loss in N NR O OR; do
      variant $loss --loss $loss
      variant $loss-no-indicator --loss $loss --no-indicator
    done
    variant N-no-ipcw --loss N --no-ipcw
    survpfn eval run --out $out/networks --model $out/runs/*
    survpfn eval run --out $out/baselines --model $baselines
    survpfn eval run --out $out/shipped --seed 42 --seed 1 --seed 2 --model paper cox
    survpfn eval study $out/baselines $out/networks $out/shipped --runs $out/runs --out docs/paper.md
