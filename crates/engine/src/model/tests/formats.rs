//! Quantised checkpoints, against the values that their makers' tools dequantise them to.
//! `scripts/make_quantised_fixtures.py` writes both.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::Device;
use ibb_files::ModelFolder;
use ibb_hub::ModelFiles;
use ibb_kernels::{Portable, SimdLevel};
use serde_json::json;

use super::{Expected, fixture, folders_in, tiny_files};
use crate::model::{self, Adapter, Cost, StoredModel};

/// `IBB_LOCAL_QUANTISED` names another output of the script, such as that of a released model.
fn root() -> PathBuf {
    std::env::var_os("IBB_LOCAL_QUANTISED").map_or_else(|| fixture("quantised"), PathBuf::from)
}

fn names() -> Vec<String> {
    folders_in(&root())
}

fn files_at(folder: &Path) -> ModelFiles {
    ModelFiles::locate(folder.to_str().unwrap()).unwrap()
}

/// `NAME+lora` is the checkpoint `NAME` with an adapter.
fn open(name: &str) -> (StoredModel, Expected) {
    let (folder, base) = (root(), name.trim_end_matches("+lora"));
    let adapter = (base != name).then(|| Adapter::open(&folder.join(name)).unwrap());
    let model = model::open(&files_at(&folder.join(base)), adapter, None).expect(name);
    (model, Expected::load(folder.join(name).to_str().unwrap()))
}

fn error_in_f32(model: &StoredModel, expected: &Expected) -> f32 {
    expected.errors(Portable::new(Device::Cpu), model).pop().unwrap()
}

#[test]
fn every_format_keeps_its_makers_values_on_every_backend() {
    let mut faults = Vec::new();
    for name in &names() {
        let (model, expected) = open(name);
        assert!(model.narrow_format().is_some(), "{name} was widened");
        let mut errors = vec![("portable", error_in_f32(&model, &expected), 1e-4)];
        errors.extend(SimdLevel::available().into_iter().map(|level| {
            (
                level.name(),
                expected.cpu_error(level, &model),
                expected.tolerance(level.rounds_activations(), &model),
            )
        }));
        println!("{name}: {errors:?}");
        faults.extend(
            errors.into_iter().filter(|(_, error, most)| error >= most).map(|fault| (name.clone(), fault)),
        );
    }
    assert_eq!(faults, []);
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU, or the stand-in of scripts/cuda-test.sh"]
fn formats_agree_on_cuda() {
    use ibb_kernels::cuda::{Cuda, Operation, Routes};

    let fastest = Operation::ALL
        .into_iter()
        .fold(Routes::PORTABLE, |routes, operation| routes.with(operation, operation.routes()[0]));
    // The self-test tries each layout. These add reordered inputs, an adapter, experts and a narrow embedding.
    for name in
        ["gptq4+lora", "nvfp4", "experts-gptq3", "experts-stacked-fp8", "gguf-mixed", "gguf-gpt-oss-mxfp4"]
    {
        let (model, expected) = open(name);
        let error = expected.rounded_error(Cuda::new(0, fastest, false).unwrap(), &model);
        assert!(error < expected.tolerance(true, &model), "{name} is off by {error}");
    }
}

#[test]
fn the_size_is_known_before_the_weights_are_read() {
    for name in names().iter().filter(|name| !name.ends_with("+lora")) {
        let loaded = Cost::new(&open(name).0).unwrap().weight_bytes;
        let counted = model::cost_from_config(&files_at(&root().join(name)), None).unwrap();
        let ratio = counted.weight_bytes as f64 / loaded as f64;
        println!("{name}: {ratio:.3}");
        // Norms and biases are not counted, and weigh more in a tiny model than in a real one.
        assert!((0.8..1.1).contains(&ratio), "{name}: {} for {loaded}", counted.weight_bytes);
    }
}

#[test]
fn a_format_that_is_not_read_is_refused_from_the_config() {
    let grouped = |weights| json!({"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"any": {"weights": weights}}});
    for (scheme, cause) in [
        (json!({"quant_method": "bitsandbytes", "load_in_4bit": true}), "bitsandbytes"),
        (json!({"quant_method": "awq", "bits": 4, "version": "GEMV"}), "gemv"),
        (json!({"quant_method": "gptq", "bits": 7}), "`bits` is 7"),
        (json!({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "fp8", "fmt": "e5m2"}), "e5m2"),
        (json!({"quant_method": "fp8", "weight_block_size": [0, 128]}), "weight_block_size"),
        (json!({"quant_algo": "W4A8_AWQ"}), "W4A8_AWQ"),
        (
            json!({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}),
            "transform_config",
        ),
        (grouped(json!({"type": "float", "num_bits": 6})), "6 bits"),
        (grouped(json!({"type": "float", "num_bits": 8, "symmetric": false})), "zero points"),
    ] {
        let mut config = tiny_files("llama").config;
        config["quantization_config"] = scheme;
        let error = format!("{:#}", model::describe_config(&config).expect_err(cause));
        assert!(error.contains(cause) && error.contains("docs/quantised.md"), "{error}");
    }
}

#[test]
fn no_damaged_gguf_file_makes_a_panic() {
    use rand::{Rng, SeedableRng};

    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("model.gguf");
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(7);
    for name in ["gguf-llama", "gguf-qwen35-moe", "gguf-gemma4-shared", "gguf-gpt-oss-mxfp4"] {
        let files = files_at(&root().join(name));
        let (bytes, header) =
            (fs::read(files.path()).unwrap(), files.gguf.as_ref().unwrap().parts[0].data_start);
        let is_refused = |bytes: &[u8]| {
            fs::write(&copy, bytes).unwrap();
            ModelFolder::open(name, &copy).and_then(|files| model::open(&files, None, None)).is_err()
        };
        assert!(!is_refused(&bytes));
        for length in [0, 3, 20, header as usize / 2, header as usize, bytes.len() - 40] {
            assert!(is_refused(&bytes[..length]), "{name} was read from {length} bytes");
        }
        let refused = (0..400).filter(|_| {
            let mut damaged = bytes.clone();
            damaged[random.random_range(0..header as usize)] = [0, 1, 0x7f, 0xff][random.random_range(0..4)];
            is_refused(&damaged)
        });
        assert!(refused.count() > 50, "{name}");
    }
}
