//! `--device`, on machines that the stand-ins for the driver and cuBLAS imitate. `.ci/cuda.sh` builds those.

use std::io::{BufRead, BufReader};

use crate::support::{Ran, Sandbox};

const SMALL: &str = "--slots 2 --ctx 64";

/// What `serve` says until it listens or gives up. If it listens it is killed, and so has no exit code.
fn serve(variables: &str, flags: &str) -> Ran {
    let (sandbox, line) = (Sandbox::new(), format!("serve --port 0 --model builtin:tiny {flags}"));
    let mut child = sandbox.command_after(&format!("export {variables};"), &line).spawn().unwrap();
    if BufReader::new(child.stdout.as_mut().unwrap()).lines().next().is_some() {
        child.kill().unwrap();
    }
    child.wait_with_output().unwrap().into()
}

#[track_caller]
fn assert_cuda_is_refused_and_auto_says_why(variables: &str, flags: &str, reason: &str) {
    serve(variables, &format!("{flags} --device cuda"))
        .exits(3)
        .says("cannot use --device cuda")
        .says(reason);
    let auto = serve(variables, flags);
    assert_eq!(auto.says("--device auto chose the CPU").says(reason).says("on the CPU").code, None);
}

#[test]
fn without_a_gpu_cuda_is_refused_and_auto_says_why() {
    assert_cuda_is_refused_and_auto_says_why("CUDA_VISIBLE_DEVICES=-1", SMALL, "NVIDIA driver");
}

#[test]
#[ignore = "needs the stand-ins: .ci/cuda.sh"]
fn on_an_unfit_machine_cuda_is_refused_and_auto_says_why() {
    for (variables, flags, reason) in [
        ("CUDA_VISIBLE_DEVICES=-1", SMALL, "sees no GPU"),
        ("STAND_IN_DRIVER_VERSION=11080", SMALL, "is for CUDA 11.8; update it"),
        ("STAND_IN_DRIVER_VERSION=12040", SMALL, "NVRTC is 13.0, but the driver is for CUDA 12.4"),
        ("STAND_IN_CAPABILITY=75", SMALL, "compute capability 7.5"),
        ("STAND_IN_CAPABILITY=990", SMALL, "NVRTC cannot compile for sm_990"),
        ("STAND_IN_MEMORY_MIB=16", SMALL, "out of memory"),
        ("STAND_IN_MEMORY_MIB=500", SMALL, "smaller model"),
        ("STAND_IN_MEMORY_MIB=600", "--kv-cells 1048576", "512 MiB of cache"),
    ] {
        assert_cuda_is_refused_and_auto_says_why(variables, flags, reason);
    }
}

#[test]
#[ignore = "needs the stand-ins: .ci/cuda.sh"]
fn auto_takes_a_gpu_that_the_model_fits() {
    let auto = serve("STAND_IN_CAPABILITY=80 STAND_IN_MEMORY_MIB=620", "");
    assert_eq!(
        auto.says("--device auto chose the GPU").says("sm_80, CUDA 13.0, NVRTC 13.0; self-check passed").code,
        None
    );
}

#[test]
#[ignore = "needs the stand-ins: .ci/cuda.sh"]
fn a_gpu_takes_longer_prompt_steps_unless_told_otherwise() {
    serve("STAND_IN_MEMORY_MIB=700", SMALL).says("on the GPU").says("2048 prompt tokens a step");
    serve("STAND_IN_MEMORY_MIB=700", &format!("{SMALL} --prefill-chunk 9")).says("9 prompt tokens a step");
    serve("CUDA_VISIBLE_DEVICES=-1", SMALL).says("256 prompt tokens a step");
}

/// `.ci/cuda.sh` has installed the NVRTC of CUDA 13 and of CUDA 12 with pip.
#[test]
#[ignore = "needs the stand-ins: .ci/cuda.sh"]
fn pips_nvrtc_is_found_off_the_library_path_in_the_version_that_the_driver_runs() {
    let only_pip = "LD_LIBRARY_PATH=$STAND_INS PYTHONPATH=$NVRTC_13:$NVRTC_12";
    for (driver, nvrtc) in [(13_000, "NVRTC 13.0"), (12_080, "NVRTC 12.8")] {
        let variables = format!("{only_pip} STAND_IN_DRIVER_VERSION={driver}");
        serve(&variables, SMALL).says("on the GPU").says(nvrtc);
    }
    serve("PYTHONPATH=$NVRTC_12 STAND_IN_DRIVER_VERSION=12080", SMALL).says("NVRTC 12.8");
}

#[test]
#[ignore = "needs the stand-ins: .ci/cuda.sh"]
fn the_self_check_refuses_to_serve_whichever_operation_is_broken() {
    for (broken, named) in [
        ("embed_bf16", "the embedding"),
        ("rms_norm_bf16", "RMSNorm"),
        ("rotations_32_bf16", "RoPE"),
        ("rope_and_store_32_bf16", "RoPE"),
        ("attend_decoding_32_bf16", "attention"),
        ("attend_prompt_32_bf16", "attention"),
        ("merge_32_bf16", "attention"),
        ("swiglu_bf16", "SwiGLU"),
        ("argmax", "argmax"),
        ("sample", "sampling"),
        ("cublas", "the matrix product"),
        ("graph", "replayed"),
    ] {
        serve(&format!("STAND_IN_BREAK={broken}"), SMALL).exits(3).says("failed its self-check").says(named);
    }
}

#[test]
#[ignore = "needs the stand-ins: .ci/cuda.sh"]
fn a_decoding_step_is_one_small_copy_in_one_replay_and_one_token_out() {
    for temperature in [0, 1] {
        let sandbox = Sandbox::new();
        let line = format!(
            "sweep --model builtin:tiny --engine '--device cuda {SMALL}' --input-tokens 20 --output-tokens 8 \
         --temperature {temperature} --requests 1 --out run"
        );
        let mut sweep = sandbox.command(&line);
        Ran::from(sweep.env("STAND_IN_LOG", sandbox.path("calls")).output().unwrap()).exits(0);
        assert_eq!(sandbox.json("run/run.json")["steps"][0]["output_tokens"], 8);
        // A token, its position and cell, an output's row, flag and draw of four words, a tile of five words, and two pages.
        let (calls, step) = (sandbox.read("calls"), "to-device 64\nreplay 1\nto-host 4\n");
        assert!(calls.ends_with(&step.repeat(5)), "{calls}");
    }
}
