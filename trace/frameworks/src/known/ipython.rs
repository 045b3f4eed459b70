//! IPython and Jupyter's kernel, which runs each cell as a file with a hash for a name.

use crate::framework::{Framework, Meaning::*};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    packages: "IPython ipykernel ipykernel_launcher ipywidgets jupyter_client traitlets prompt_toolkit",
    python: &[(RunsCell, &["IPython/core/interactiveshell.py"], &["run_cell*"])],
    ..Framework::EMPTY
};

/// The attributes that lead from the module `__main__`, through a bound method's object, to the dict
/// that has each such file's execution count.
pub const SHELL_GETTER: &str = "get_ipython";
pub const CELL_NUMBERS: [&str; 2] = ["compile", "_filename_map"];

/// Such as `/tmp/ipykernel_812/2707901532.py`.
pub fn is_cell(file: &str) -> bool {
    let stem = file.strip_suffix(".py");
    stem.is_some_and(|stem| stem.ends_with(|c: char| c.is_ascii_digit()))
        && file.contains("/ipykernel_")
}

/// As IPython's own tracebacks have it.
pub fn cell_name(number: u64) -> String {
    format!("Cell In[{number}]")
}
