//! Ubuntu lets a program use user namespaces only if an AppArmor profile says so.

use std::path::Path;

use anyhow::{Context, Result};

pub const RESTRICTION: &str = "kernel.apparmor_restrict_unprivileged_userns";

pub const ADVICE: &str = "To allow it for this one program: tollgate apparmor | sudo tee /etc/apparmor.d/tollgate && \
                          sudo apparmor_parser -r /etc/apparmor.d/tollgate";

/// It grants user namespaces and restricts nothing, as the profiles that Ubuntu has for browsers do.
pub fn profile(binary: &Path) -> Result<String> {
    // AppArmor would read these as a pattern, which could match other programs.
    let is_plain = |path: &&str| !path.contains(|c: char| c.is_control() || "\"\\*?[]{}^".contains(c));
    let path = binary.to_str().filter(is_plain).with_context(|| {
        format!(
            "a profile cannot name {}; move the program to a path without special characters",
            binary.display()
        )
    })?;
    Ok(format!("abi <abi/4.0>,\n\nprofile tollgate \"{path}\" flags=(unconfined) {{\n  userns,\n}}\n"))
}
