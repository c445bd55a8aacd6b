//! What the wrappers around a connection have in common.

/// Implements `AsyncWrite` for a wrapper that changes only reading, by passing each call to its field.
macro_rules! write_through {
    ($wrapper:ident.$field:ident) => {
        impl<S: tokio::io::AsyncWrite + Unpin> tokio::io::AsyncWrite for $wrapper<S> {
            $crate::base::stream::write_through!(@$field.poll_write(buf: &[u8]) -> usize);
            $crate::base::stream::write_through!(@$field.poll_write_vectored(bufs: &[std::io::IoSlice<'_>]) -> usize);
            $crate::base::stream::write_through!(@$field.poll_flush() -> ());
            $crate::base::stream::write_through!(@$field.poll_shutdown() -> ());

            fn is_write_vectored(&self) -> bool {
                self.$field.is_write_vectored()
            }
        }
    };
    (@$field:ident.$method:ident($($argument:ident: $type:ty)?) -> $output:ty) => {
        fn $method(
            mut self: std::pin::Pin<&mut Self>,
            cx: &mut std::task::Context<'_>,
            $($argument: $type)?
        ) -> std::task::Poll<std::io::Result<$output>> {
            std::pin::Pin::new(&mut self.$field).$method(cx, $($argument)?)
        }
    };
}
pub(crate) use write_through;
