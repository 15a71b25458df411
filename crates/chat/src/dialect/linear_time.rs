//! Counts the instructions that reading takes, which unlike seconds do not depend on the machine's load.

use std::hint::black_box;
use std::process::Command;
use std::{env, fs};

use ibb_pyjson::{Value, object};

use super::properties::tools;
use super::{DIALECTS, Dialect};

/// This variable is set in the process whose instructions are counted.
const COUNTED: &str = "IBB_LOCAL_COUNTED";
const TEST: &str = "dialect::linear_time::four_times_the_text_takes_about_four_times_the_work";
/// Both counts are well past the number of broken calls at which a reader gives up.
const REPEATS: [usize; 2] = [200, 800];

/// A start and a piece to repeat: replies that loop, as small models' do.
fn loops(dialect: &Dialect) -> Vec<(String, String)> {
    let call = dialect.write(&[object! { "name" => "f", "arguments" => object! { "text" => "CUT" } }]);
    let (opening, closing) = call.split_once("CUT").unwrap();
    let (opener, thinking) = (dialect.call_openers()[0], dialect.thinking);
    let pieces = [&call, opening, closing, opener, thinking.open, thinking.close];
    let mut loops: Vec<_> = pieces.map(|piece| (String::new(), piece.to_owned())).into();
    loops.push((String::new(), format!("{opener}{call} [\"")));
    loops.push((opening.to_owned(), "</parameter></arg_value>\\\\ <|[".to_owned()));
    let bare_call = dialect.write(&[object! { "name" => "f", "arguments" => object! {} }]);
    loops.push((String::new(), format!("{bare_call}{opening}")));
    loops.push(("See ".to_owned(), "[f(a ".to_owned()));
    loops
}

#[inline(never)]
fn counted_read(dialect: &Dialect, text: &str, tools: &[Value]) {
    black_box(dialect.read(black_box(text), tools, false));
}

#[test]
#[ignore = "needs valgrind"]
fn four_times_the_text_takes_about_four_times_the_work() {
    let cases =
        DIALECTS.iter().flat_map(|dialect| loops(dialect).into_iter().map(move |case| (dialect, case)));
    if env::var_os(COUNTED).is_some() {
        for (dialect, (start, piece)) in cases {
            for repeats in REPEATS {
                counted_read(dialect, &(start.clone() + &piece.repeat(repeats)), &tools());
            }
        }
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let function = format!("{}::counted_read", module_path!());
    let ran = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=count"])
        .args([format!("--zero-before={function}"), format!("--dump-after={function}")])
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--exact", TEST])
        .env(COUNTED, "1")
        .current_dir(&folder)
        .output()
        .expect("valgrind should be installed");
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));

    let instructions = |read: usize| -> f64 {
        let profile = fs::read_to_string(folder.path().join(format!("count.{read}"))).unwrap();
        profile.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap()
    };
    for (index, (dialect, case)) in cases.enumerate() {
        // Quadratic work would give 16.
        let growth = instructions(2 * index + 2) / instructions(2 * index + 1);
        println!("{growth:.2} {} {case:?}", dialect.name);
        assert!(growth < 5.5, "{} takes {growth:.1} times the work on {case:?}", dialect.name);
    }
}
