//! `profctl env`

use std::io::Write;

pub fn run() -> anyhow::Result<()> {
    let environment = profd::gpu::environment(false)?;
    environment.messages.iter().for_each(crate::say);
    let mut out = std::io::stdout().lock();
    for (name, value) in &environment.variables {
        let value = shlex::bytes::try_quote(value.as_encoded_bytes())?;
        out.write_all(&[b"export ", name.as_bytes(), b"=", &value, b"\n"].concat())?;
    }
    Ok(())
}
