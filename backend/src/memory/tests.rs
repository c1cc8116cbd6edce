use std::path::Path;

use serde_json::json;

use super::*;
use crate::device::Options;
use crate::folder::Folder;
use crate::model::{Blueprint, Sliding};

const GIB: u64 = 1 << 30;

fn profile(id: DeviceId) -> Profile {
    Profile::of(&Options { id: Some(id), ..Options::default() })
}

/// The address space that the program is taken to have reserved.
const RESERVED: u64 = 100 << 20;

fn plan(fixture: &str, id: DeviceId, free: u64, cap: Option<u64>) -> Plan {
    plan_under(fixture, id, Limit { kind: Kind::Machine, bytes: free }, cap)
}

fn plan_under(fixture: &str, id: DeviceId, limit: Limit, cap: Option<u64>) -> Plan {
    let folder = Folder::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(fixture));
    let family = Family::read_folder(folder, &Default::default()).unwrap();
    let room = Room { committed: 0, reserved: RESERVED, limits: vec![limit] };
    let settings = Settings { memory_cap: cap, ..Settings::default() };
    Plan::new(&[&family], &profile(id), &room, super::Options::of(&settings))
}

fn kind_of_shortage(plan: Plan) -> Option<Kind> {
    plan.shortage().map(|demand| demand.limit.kind)
}

fn gemma_31b() -> Blueprint {
    let config = json!({
        "model_type": "gemma4_text", "vocab_size": 262144, "hidden_size": 5376, "intermediate_size": 21504,
        "num_hidden_layers": 60, "max_position_embeddings": 262144, "num_attention_heads": 32,
        "num_key_value_heads": 16, "head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 4,
        "attention_k_eq_v": true, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Blueprint::read(&Folder::new(folder.path()), "config.json").unwrap()
}

#[test]
fn a_cap_above_the_free_memory_counts_as_the_free_memory() {
    for id in [DeviceId::Cpu, DeviceId::Cuda(0)] {
        let beyond = plan("decider", id, GIB, Some(80 * GIB));
        assert_eq!(beyond.engine.jobs_bytes, plan("decider", id, 80 * GIB, Some(GIB)).engine.jobs_bytes);
        assert!(beyond.engine.jobs_bytes < GIB);
        assert_eq!(kind_of_shortage(plan("decider", id, 1 << 20, Some(80 * GIB))), Some(Kind::Machine));
    }
}

#[test]
fn a_cap_is_refused_below_the_needs_and_every_share_fits_above_them() {
    let needs = plan("d3", DeviceId::Cpu, GIB, None).needs;
    assert_eq!(
        kind_of_shortage(plan("d3", DeviceId::Cpu, u64::MAX, Some(needs.total() - 1))),
        Some(Kind::Cap)
    );
    for cap in [needs.total(), needs.total() + 12_345_678, 100 * GIB] {
        let plan = plan("d3", DeviceId::Cpu, u64::MAX, Some(cap));
        let Planning { window_bytes, quick_planners, quick, large } = plan.planning;
        let planner = |memory: PlannerMemory| memory.scratch_bytes + memory.tree_bytes + memory.waiting_bytes;
        let planning = window_bytes + quick_planners as u64 * planner(quick) + planner(large);
        assert_eq!(plan.shortage(), None);
        assert!(needs.weights + needs.pass + needs.scratch + plan.engine.jobs_bytes + planning < cap);
    }
}

#[test]
fn each_limit_is_held_against_what_it_counts() {
    let needs = plan("decider", DeviceId::Cpu, GIB, None).needs;
    for (kind, counted) in [
        (Kind::Data, needs.total() - needs.weights),
        (Kind::AddressSpace, needs.total() + RESERVED),
        (Kind::FileSize, needs.weights),
        (Kind::ControlGroup, needs.total()),
    ] {
        let under = |bytes| plan_under("decider", DeviceId::Cpu, Limit { kind, bytes }, None);
        assert_eq!(kind_of_shortage(under(counted - 1)), Some(kind));
        assert_eq!(kind_of_shortage(under(counted)), None);
        assert_eq!(under(counted).engine.prefix_cache_bytes > 0, kind == Kind::FileSize);
    }
}

#[test]
fn the_prefix_cache_has_its_default_or_half_of_what_is_spare_and_the_largest_job_still_fits() {
    for id in [DeviceId::Cpu, DeviceId::Cuda(0)] {
        let needs = plan("decider", id, 80 * GIB, None).needs;
        assert_eq!(plan("decider", id, 80 * GIB, None).engine.prefix_cache_bytes, GIB / 2);
        for spare in [0, 1 << 20, GIB / 2] {
            let engine = plan("decider", id, needs.total() + spare, None).engine;
            let spare = if id == DeviceId::Cpu { spare - spare / SPARE_PER_PLANNING_BYTE } else { spare };
            assert_eq!(engine.prefix_cache_bytes, spare / 2);
            assert_eq!(engine.jobs_bytes, needs.largest_job + spare / 2);
        }
    }
}

#[test]
fn sliding_layers_of_a_long_prompt_cost_their_window_in_the_devices_own_type() {
    let extent = Extent { longest_row: 36_864, leaves: 1, largest_block: 0 };
    let job = |id| Footprint::of_layers(&gemma_31b(), &profile(id)).job(extent);
    // Ten global layers keep every position. Fifty keep one window, and one of those keeps it twice.
    let values = 10 * 36_864 * 2 * 4 * 512 + 51 * 1024 * 2 * 16 * 256;
    assert_eq!(job(DeviceId::Cuda(0)), JobMemory { bytes: 2 * values, sliding: Sliding::Windows });
    assert_eq!(job(DeviceId::Cpu).bytes, 4 * values);
}

#[test]
fn a_short_prompt_with_many_forks_is_kept_by_position() {
    let extent = Extent { longest_row: 2048, leaves: 64, largest_block: 0 };
    let job = Footprint::of_layers(&gemma_31b(), &profile(DeviceId::Cuda(0))).job(extent);
    let values = 2048 * (10 * 2 * 4 * 512 + 50 * 2 * 16 * 256);
    assert_eq!(job, JobMemory { bytes: 2 * values, sliding: Sliding::ByPosition });
}
