//! Takes the arguments' values out of a command line, as any of them may be a secret.
//!
//! What stays is the program, its script or module, and the names of options. A word that could be
//! either a name or a value is taken for a value.

use profd_capture::names::base_name;
use profd_capture::proto::Process;

use crate::rules;

const HIDDEN: &str = "***";
const LONGEST_NAME: usize = 80;

pub const SHELLS: &[&str] = &["sh", "ash", "bash", "dash", "ksh", "zsh"];
const OTHER_INTERPRETERS: &[&str] = &["julia", "lua", "node", "perl", "Rscript", "ruby"];
const SCRIPT_ENDINGS: &[&str] = &[".py", ".sh"];
/// Programs whose arguments are their own options, and then a command.
const WRAPPERS: &str = "chrt conda env ionice micromamba mpiexec mpirun nice nohup numactl poetry \
    profctl setsid srun stdbuf sudo taskset time timeout uv";
const SUBCOMMANDS: &[&str] = &["launch", "run"];
/// The last words of the names of options whose next word is a value, whatever it looks like.
const SECRET_WORDS: &str = "apikey auth credential credentials key pass passphrase passwd password \
    pwd secret token";

/// Hides the values in a process's command, unless that has been decided before.
pub fn screen(process: &mut Process) {
    if !std::mem::replace(&mut process.command_is_screened, true) {
        process.command = without_values(&process.command);
        process.name = name_without_values(&process.name).into();
    }
}

/// `setproctitle` also makes the start of the title the name of the process and of its threads.
pub fn name_without_values(name: &str) -> &str {
    let ends = ["=", " -", "://"].map(|mark| name.find(mark));
    &name[..ends.into_iter().flatten().min().unwrap_or(name.len())]
}

pub fn without_values(command: &[String]) -> Vec<String> {
    let mut words = Vec::from_iter(command.iter().map(String::as_str));
    // A title is padded with empty words.
    while words.last() == Some(&"") {
        words.pop();
    }
    let Some((&first, rest)) = words.split_first() else {
        return Vec::new();
    };
    let is_path_with_spaces = !rest.is_empty() && is_path(first) && !first.contains(" -");
    if !is_path_with_spaces {
        words.splice(..1, first.split_whitespace());
    }
    let mut line = Line {
        shown: Vec::new(),
        expects: Expects::Program,
        previous: "",
    };
    for word in words {
        let (shown, next) = line.read(word);
        line.shown.push(shown);
        (line.expects, line.previous) = (next, word);
    }
    line.shown
}

/// What the next word can be.
#[derive(Clone, Copy)]
enum Expects {
    Program,
    /// An option of Python's own, or its script.
    Python,
    PythonOptionValue,
    Module,
    /// A shell's flag, or its script.
    Shell,
    Script,
    /// A launcher's option, or what it launches.
    Launched(Launcher),
    Argument,
    /// Anything after `--`.
    Value,
}

#[derive(Clone, Copy, Default)]
struct Launcher {
    runs_python: bool,
    /// A word that was hidden as an option's value may have been the program.
    may_have_passed_program: bool,
}

struct Line<'a> {
    shown: Vec<String>,
    expects: Expects,
    previous: &'a str,
}

impl Line<'_> {
    /// What to show of the word, and what can follow it.
    fn read(&self, word: &str) -> (String, Expects) {
        let is_option = word.starts_with('-');
        match self.expects {
            Expects::Value => (HIDDEN.into(), Expects::Value),
            Expects::Argument | Expects::Launched(_) if takes_secret(self.previous) => {
                (HIDDEN.into(), self.expects)
            }
            Expects::Launched(launcher) => self.launched(word, launcher),
            Expects::Program => program(word),
            Expects::Python if is_option => python_option(word),
            Expects::PythonOptionValue => (HIDDEN.into(), Expects::Python),
            Expects::Module => module(word),
            Expects::Shell if is_flags(word, "abefhilmnuvx") => (word.into(), Expects::Shell),
            Expects::Python | Expects::Shell | Expects::Script if !is_option => program(word),
            _ if word == "--" => (word.into(), Expects::Value),
            _ => (argument(word), Expects::Argument),
        }
    }

    fn launched(&self, word: &str, mut launcher: Launcher) -> (String, Expects) {
        let follows_option = self.previous.starts_with('-')
            && !self.previous.contains('=')
            && !["--", "--no-python", "--no_python", "--standalone"].contains(&self.previous);
        let is_assignment = word.contains('=') && !is_path(word);
        let is_script = SCRIPT_ENDINGS.iter().any(|end| word.ends_with(end));
        let is_interpreter = !matches!(after(word), Expects::Argument);
        let is_program = match follows_option {
            // It may be the option's value, as are a prolog and `user:token@registry/python`.
            true if word.contains(['@', ':', '#']) => false,
            true => is_interpreter || launcher.runs_python && word.ends_with(".py"),
            false => is_interpreter || is_script,
        };
        let shown = if word == "--" || SUBCOMMANDS.contains(&word) && !follows_option {
            word.into()
        } else if word.starts_with('-') || is_assignment {
            argument(word)
        } else if is_program {
            return program(word);
        } else if launcher.runs_python && ["-m", "--module"].contains(&self.previous) {
            return module(word);
        } else if word.starts_with(|c: char| c.is_ascii_digit()) {
            HIDDEN.into()
        } else if follows_option {
            launcher.may_have_passed_program = true;
            HIDDEN.into()
        } else if launcher.may_have_passed_program {
            return (HIDDEN.into(), Expects::Argument);
        } else {
            return program(word);
        };
        (shown, Expects::Launched(launcher))
    }
}

/// Whether a program or module is a framework's, and only starts a Python script or module.
pub fn is_python_launcher(name: &str) -> bool {
    rules::words(|framework| framework.launchers).any(|one| one == name)
}

fn is_path(word: &str) -> bool {
    ["/", "./", "../"].iter().any(|root| word.starts_with(root))
}

fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

/// Whether the word is a dash and some of these letters.
fn is_flags(word: &str, letters: &str) -> bool {
    let flags = word.strip_prefix('-').unwrap_or_default();
    !flags.is_empty() && flags.chars().all(|flag| letters.contains(flag))
}

fn program(word: &str) -> (String, Expects) {
    match word.contains("://") || word.contains('=') && !is_path(word) {
        true => (argument(word), Expects::Argument),
        false => (word.into(), after(word)),
    }
}

fn module(word: &str) -> (String, Expects) {
    match word
        .chars()
        .all(|c| c.is_alphanumeric() || "._".contains(c))
    {
        true => (word.into(), after(word)),
        false => (HIDDEN.into(), Expects::Argument),
    }
}

/// What can follow this program, script or module.
fn after(program: &str) -> Expects {
    let name = base_name(program);
    let is_version = |rest: &str| rest.chars().all(|c| "0123456789.dmt".contains(c));
    let mut versions = ["python", "pypy"]
        .map(|stem| name.strip_prefix(stem))
        .into_iter();
    let runs_python = is_python_launcher(name);
    if versions.any(|version| version.is_some_and(is_version)) {
        Expects::Python
    } else if SHELLS.contains(&name) {
        Expects::Shell
    } else if OTHER_INTERPRETERS.contains(&name) {
        Expects::Script
    } else if runs_python || is_listed(WRAPPERS, name) {
        Expects::Launched(Launcher {
            runs_python,
            ..Launcher::default()
        })
    } else {
        Expects::Argument
    }
}

/// Python's flags can share a word, and the last can be an option with its value, as in `-umpip`.
fn python_option(word: &str) -> (String, Expects) {
    let rest = word[1..].trim_start_matches(|flag| "bBdEhiIOPqRsSuvVx".contains(flag));
    let (option, value) = word.split_at(word.ceil_char_boundary(word.len() - rest.len() + 1));
    match (rest.chars().next(), value) {
        (None, _) if word != "-" => (word.into(), Expects::Python),
        (Some('m'), "") => (word.into(), Expects::Module),
        (Some('m'), name) => {
            let (name, next) = module(name);
            (format!("{option}{name}"), next)
        }
        (Some('W' | 'X'), "") => (word.into(), Expects::PythonOptionValue),
        (Some('W' | 'X'), _) => (format!("{option}{HIDDEN}"), Expects::Python),
        _ => (argument(word), Expects::Argument),
    }
}

fn argument(word: &str) -> String {
    let (name, value) = word.split_once('=').unzip();
    let name = name.unwrap_or(word);
    if let Some(long) = name.strip_prefix("--") {
        return match value {
            _ if !is_name(long) => HIDDEN.into(),
            Some(_) => format!("{name}={HIDDEN}"),
            None => word.into(),
        };
    }
    if let Some(short) = word.strip_prefix('-') {
        let letters = short.bytes().take_while(u8::is_ascii_alphabetic).count();
        return match letters {
            _ if letters == short.len() && letters <= 2 => word.into(),
            0 => HIDDEN.into(),
            _ => format!("{}{HIDDEN}", &word[..2]),
        };
    }
    // Hydra's keys can begin with `+` or `~`. Base64 can end with `=`.
    let has_value = value.is_some_and(|value| !value.trim_start_matches('=').is_empty());
    match has_value && is_name(name.trim_start_matches(['+', '~'])) {
        true => format!("{name}={HIDDEN}"),
        false => HIDDEN.into(),
    }
}

fn is_name(text: &str) -> bool {
    let has = |kind: fn(&u8) -> bool, part: &str| part.bytes().any(|byte| kind(&byte));
    let kinds = [
        u8::is_ascii_uppercase,
        u8::is_ascii_lowercase,
        u8::is_ascii_digit,
    ];
    let looks_random = |part: &str| part.len() >= 12 && kinds.iter().all(|&kind| has(kind, part));
    text.len() <= LONGEST_NAME
        && text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && (text.chars()).all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        && !text.split('.').any(looks_random)
}

fn takes_secret(option: &str) -> bool {
    let last = option.rsplit(['-', '_', '.']).next().unwrap_or_default();
    option.starts_with('-')
        && is_listed(SECRET_WORDS, &last.to_lowercase())
        && !option.contains('=')
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Words are split at spaces, and a `·` is a space inside one.
    fn shown(line: &str) -> String {
        let words = Vec::from_iter(line.split(' ').map(|word| word.replace('·', " ")));
        without_values(&words).join(" ")
    }

    #[test]
    fn names_stay_and_values_go() {
        let cases = "\
            python train.py --hf_token=S --lr 3e-4 --bf16 S | python train.py --hf_token=*** --lr *** --bf16 ***
            ./train -kS123 -k S -np 4 -j4 -pS=1 -5 - | ./train -k*** -k *** -np *** -j*** -p*** *** -
            python a.py db.pass=S +x.y=S ~z=S | python a.py db.pass=*** +x.y=*** ~z=***
            python a.py c2VjcmV0= c2VjcmU== a/b=S | python a.py *** *** ***
            python a.py --token -Sxyz --api-key --S --password S=1 | python a.py --token *** --api-key *** --password ***
            python a.py --x --Zq3vB81kLmQ9 | python a.py --x ***
            python a.py -- --S -S k=S | python a.py -- *** *** ***
            python a.py https://u:S@h/x?t=S --url=s3://S b.py | python a.py *** --url=*** ***
            python -c print('S') S.py --k S | python -c *** *** --k ***
            python3.13t -uc S | python3.13t -uc ***
            python -cS123 S | python -c*** ***
            python - S | python - ***
            /usr/bin/python3 -u -X S -WS -m pkg.train S | /usr/bin/python3 -u -X *** -W*** -m pkg.train ***
            python -umpkg S | python -umpkg ***
            sh -c python·a.py·S S | sh -c *** ***
            bash -ec S.sh | bash -ec ***
            /bin/bash -ex ./run.sh S | /bin/bash -ex ./run.sh ***
            node -e S | node -e ***
            env -u S HF=S python a.py S | env -u *** HF=*** python a.py ***
            env K=S.py ./train S | env K=*** ./train ***
            env -i ./train S | env -i *** ***
            taskset -c 0 ./train S S.py | taskset -c *** ./train *** ***
            uv run https://u:S@h/a.py | uv run ***
            python /v/bin/torchrun --nproc-per-node gpu --rdzv-id=S a.py S.py | python /v/bin/torchrun --nproc-per-node *** --rdzv-id=*** a.py ***
            python -m torch.distributed.run --nnodes 1 -m pkg.train S | python -m torch.distributed.run --nnodes *** -m pkg.train ***
            torchrun --no-python ./train --config S.py | torchrun --no-python ./train --config ***
            accelerate launch --multi_gpu a.py --k S | accelerate launch --multi_gpu a.py --k ***
            mpirun -np 2 -x K=S python a.py S | mpirun -np *** -x K=*** python a.py ***
            srun --task-prolog /x/S.sh python a.py | srun --task-prolog *** python a.py
            srun --image u:S@h/python python a.py | srun --image *** python a.py
            srun -m S --token S.py python a.py | srun -m *** --token *** python a.py
            trainer·--token·S·k=S·S    | trainer --token *** k=*** ***
            python·a.py·--k=S K=S | python a.py --k=*** K=***
            job:token=S | ***
            /my·env/lr=1/python a.py S | /my env/lr=1/python a.py ***";
        for case in cases.lines() {
            let (line, expected) = case.trim_start().split_once(" | ").unwrap();
            assert_eq!(shown(line), expected);
        }
        assert_eq!(name_without_values("train --token S"), "train");
        assert_eq!(name_without_values("pt_data_worker"), "pt_data_worker");
    }

    #[test]
    fn no_word_after_the_script_shows_a_value_and_no_line_panics() {
        let starts = [
            "./train",
            "python a.py",
            "python -m pkg",
            "sh -c",
            "env A=1 python -u a.py",
            "torchrun --nnodes 1 a.py",
            "srun --exclusive python -c",
        ];
        let values = "SECRET --k=SECRET -kSECRET k=SECRET SECRET.py ./SECRET -cSECRET -mSECRET \
            -éSECRET é=SECRET x://SECRET --k -m -c -- - = --= python run sh";
        let values = Vec::from_iter(values.split(' '));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let count = random.usize(1..6);
            let rest = Vec::from_iter((0..count).map(|_| *random.choice(&values).unwrap()));
            let line = format!("{} {}", random.choice(starts).unwrap(), rest.join(" "));
            assert!(!shown(&line).contains("SECRET"), "{line}");
            let anywhere = shown(&format!("python {}", rest.join(" ")));
            assert_eq!(anywhere.split(' ').count(), count + 1);
        }
    }
}
